# A reward model on preference pairs. It then scores rows with a prompt and a completion:
#   orchestrator predict runs/reward --data answers.jsonl
task: reward
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
adapter: {type: lora, rank: 16}
data:
  train: {path: trl-lib/ultrafeedback_binarized, split: train, limit: 2000, sample: true}
  eval: 0.1
  max_length: 512
train: {batch_size: 16}

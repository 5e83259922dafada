# SimPO on preference pairs, which needs no reference model. For another loss, add task.loss=sigmoid, ipo, hinge or orpo.
task: {type: dpo, loss: simpo}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
adapter: {type: lora, rank: 16}
data:
  train: {path: trl-lib/ultrafeedback_binarized, split: train, limit: 2000, sample: true}
  eval: 0.1
  max_length: 512
train: {batch_size: 16}

# KTO on answers that are each marked as good or bad, such as by users' thumbs.
task: kto
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
adapter: {type: lora, rank: 16}
data:
  train: {path: trl-lib/kto-mix-14k, split: train, limit: 2000, sample: true}
  eval: 0.1
  max_length: 512
train: {batch_size: 16}

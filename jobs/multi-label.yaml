# Any number of 28 emotions for each comment. The column labels lists their indices.
task: {type: classification, multi_label: true}
model: {path: distilbert/distilgpt2}
adapter: {type: lora, rank: 16}
data:
  train: {path: google-research-datasets/go_emotions, subset: simplified, split: train}
  eval: {path: google-research-datasets/go_emotions, subset: simplified, split: validation}
  label: labels
train: {batch_size: 32, learning_rate: 1e-3}

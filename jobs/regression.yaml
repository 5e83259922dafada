# Sentiment as a number from 0 (negative) to 2 (positive).
task: regression
model: {path: distilbert/distilgpt2}
adapter: {type: lora, rank: 16}
data:
  train: {path: cardiffnlp/tweet_eval, subset: sentiment, split: train, limit: 6000, sample: true}
  eval: {path: cardiffnlp/tweet_eval, subset: sentiment, split: validation}
train: {batch_size: 32, learning_rate: 5e-4}

# DistilGPT2 learns GPT-2's distribution of next tokens on a corpus, with half of the loss on the text's own tokens.
task: {type: distill, teacher: openai-community/gpt2, sft_weight: 0.5}
model: {path: distilbert/distilgpt2}
data:
  train: {path: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: train}
  eval: {path: Salesforce/wikitext, subset: wikitext-2-raw-v1, split: validation}
  max_length: 256
train: {batch_size: 4, steps: 500, learning_rate: 5e-5}

# @package _global_
# Pretrain a language model. Needs data.sources.NAME.path=PATH, data.tokenizer=NAME and the hf extra.
# For a Hugging Face architecture, add model=causal_lm model.name=config.json.
defaults:
  - override /model: gpt
  - override /data: corpus
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: wsd

task: {sample_tokens: 60}
lr: 1.0e-3
duration: 1ep
batch_size: 16
optimizer: {betas: [0.9, 0.95], weight_decay: 0.1}

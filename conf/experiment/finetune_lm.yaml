# @package _global_
# Fine-tune a Hugging Face language model. Needs data.path=FILE and the hf extra.
# For LoRA, add model.lora_rank=8 lr=5e-4.
defaults:
  - override /model: causal_lm
  - override /data: documents
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: linear

task: {sample_tokens: 60}
lr: 5.0e-5
duration: 1ep
batch_size: 8

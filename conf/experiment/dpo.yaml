# @package _global_
# Teach a chat model to prefer one reply to another. Needs data.path=FILE and the hf extra.
# For LoRA, add model.lora_rank=8 lr=2e-5.
defaults:
  - override /model: causal_lm
  - override /data: preferences
  - override /task: dpo
  - override /optimizer: adamw
  - override /scheduler: linear

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
lr: 1.0e-6
duration: 1ep
batch_size: 8

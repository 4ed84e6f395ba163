# @package _global_
# Fine-tune a Hugging Face model on conversations. Needs data.path=FILE and the hf extra.
# For LoRA, add model.lora_rank=8 lr=5e-4.
defaults:
  - override /model: causal_lm
  - override /data: chat
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: linear

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
task: {sample_tokens: 60}
lr: 5.0e-5
duration: 1ep
batch_size: 4

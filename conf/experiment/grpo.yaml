# @package _global_
# Teach a language model to earn a reward. Needs data.path=FILE, task.reward=FUNCTION and the hf extra.
# For LoRA, add model.lora_rank=8 lr=2e-5.
defaults:
  - override /model: causal_lm
  - override /data: questions
  - override /task: grpo
  - override /optimizer: adamw
  - override /scheduler: linear

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
eval: {metric: val/reward}
lr: 1.0e-6
duration: 1ep
batch_size: 4  # prompts, each with its group

# @package _global_
# nanoGPT's CPU recipe for Tiny Shakespeare. Needs data.path=FILE.
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: cosine

model: {layers: 4, heads: 4, width: 128, rotary: false}
data:
  path: tinyshakespeare.txt
  context: 64
  stride: 1
lr: 1.0e-3
duration: 2000
batch_size: 12
optimizer: {betas: [0.9, 0.99], weight_decay: 0.1}
scheduler: {warmup: 100, floor: 0.1}

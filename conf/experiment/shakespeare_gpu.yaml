# @package _global_
# nanoGPT's one-GPU recipe for Tiny Shakespeare. Needs data.path=FILE.
# It overfits before the end, so use the best checkpoint.
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: cosine

model: {layers: 6, heads: 6, width: 384, dropout: 0.2, rotary: false}
data:
  path: tinyshakespeare.txt
  context: 256
  stride: 1
lr: 1.0e-3
duration: 5000
batch_size: 64
optimizer: {betas: [0.9, 0.99], weight_decay: 0.1}
scheduler: {warmup: 100, floor: 0.1}
eval: {every: 250}

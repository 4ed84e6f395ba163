# @package _global_
# The characters, split and evaluation of `shakespeare`, and its loss for far less compute.
# Needs data.path=FILE.
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: next_token
  - override /optimizer: adamw
  - override /scheduler: wsd

model:
  layers: 1
  heads: 2
  width: 96
  rotary: true
  qk_norm: true
  activation: squared_relu
  tied: false
  bigrams: 4290   # a row for each pair of the 65 characters, and for each at a window's start
  init_std: 0.06
data:
  path: tinyshakespeare.txt
  context: 64
task: {sample_tokens: 0}
lr: 1.0e-2
duration: 300
batch_size: 16
optimizer: {betas: [0.8, 0.98], weight_decay: 0.0}
scheduler: {warmup: 20, decay: 60%}
components:
  embeddings: {match: ["embedding.*", "bigrams.*"], lr: 0.05}
eval: {every: null}

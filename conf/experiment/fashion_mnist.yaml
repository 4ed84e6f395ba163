# @package _global_
# A small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).
defaults:
  - override /model: cnn
  - override /data: idx
  - override /task: classify
  - override /optimizer: adamw
  - override /scheduler: linear

data:
  path: /usr/share/datasets/fashion-mnist   # where Debian's dataset-fashion-mnist puts it
  flip: true
task: {label_smoothing: 0.1}
lr: 5.0e-3
duration: 4ep
batch_size: 64
optimizer: {weight_decay: 0.05}
scheduler: {warmup: 10%}
log: {every: 100}
eval: {every: 1ep, metric: val/accuracy}

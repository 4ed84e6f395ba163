# @package _global_
defaults:
  - override /model: mine
  - override /data: mine
  - override /task: mine
  - override /hooks: [trouble]

lr: 1e-2
duration: 12
batch_size: 6
device: cpu
log: {every: 2}
eval: {every: 5}
checkpoint: {every: 4}
mlflow: {live: false}

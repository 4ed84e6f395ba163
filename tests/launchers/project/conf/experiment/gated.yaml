# @package _global_
defaults:
  - override /model: gated
  - override /data: gated
  - override /task: gated
  - override /hooks: [gate]

lr: 0.01
duration: 24
batch_size: 6
log: {every: 1}
eval: {every: 10}
checkpoint: {every: 4}
mlflow: {live: false}

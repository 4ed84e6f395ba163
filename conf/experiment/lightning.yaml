# @package _global_
# A LightningModule and a LightningDataModule, unchanged. Needs model._target_=..., and data._target_=...
# unless the module has the loaders. The defaults are those of Lightning's Trainer.
defaults:
  - override /model: null
  - override /data: null
  - override /task: lightning
  - override /optimizer: lightning
  - override /scheduler: constant

lr: null  # configure_optimizers sets it
batch_size: null  # the loader's, on each rank. A multiple of that accumulates
duration: 1000ep
clip_norm: null
precision: fp32
# The result is the last weights, or the best if eval.metric names one of the module's scores.
eval: {every: 1ep, metric: null}
checkpoint: {keep_best: null}

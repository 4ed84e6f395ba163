# @package _global_
# Fine-tune a Hugging Face model to classify texts. Needs data.path=FILE, with a text and a label, and the hf extra.
defaults:
  - override /model: text_classifier
  - override /data: labelled_text
  - override /task: classify
  - override /optimizer: adamw
  - override /scheduler: linear

task: {f1: true}
lr: 5.0e-5
duration: 3ep
batch_size: 16
eval: {every: 1ep, metric: val/f1}

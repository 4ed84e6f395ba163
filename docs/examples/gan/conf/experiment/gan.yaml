# @package _global_
defaults:
  - override /model: gan
  - override /data: ring
  - override /task: adversarial
  - override /optimizer: adam
  - override /scheduler: linear

duration: 1500
batch_size: 128
optimizer: {betas: [0.5, 0.99]}
log: {every: 100}
components:
  generator: {match: "generator.*", lr: 1.0e-3}
  discriminator:
    match: "discriminator.*"
    lr: 5.0e-3
    optimizer: {_target_: torch.optim.RMSprop}

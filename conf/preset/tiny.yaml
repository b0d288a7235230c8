# @package _global_
# Grey images of up to 28 pixels, on a CPU.
defaults:
  - override /encoder: tiny
  - override /views: digits

train:
  epochs: 90
optim:
  lr: 0.02
  weight_decay: 0.2

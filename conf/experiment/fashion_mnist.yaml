# @package _global_
# Under a quarter of an hour on two CPU cores.
defaults:
  - override /data: fashion_mnist

encoder:
  widths: [32, 64, 256]
  grid: 1  # Global pooling, so that texture counts for more than outline.
method:
  prototypes: 30
  temperature: 0.3  # Softer predictions keep similar prototypes close, so that k-means can merge them.
train:
  epochs: 8
optim:
  lr: 0.015
  weight_decay: 0.1

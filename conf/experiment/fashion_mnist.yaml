# @package _global_
# Under a quarter of an hour on two CPU cores.
defaults:
  - override /data: fashion_mnist

encoder:
  widths: [32, 64, 256]
  grid: 1  # Pooled to a point, so that fabric counts for more than outline.
method:
  prototypes: 30
  temperature: 0.3  # Softer predictions keep like prototypes near each other, for k-means to join.
train:
  epochs: 8
optim:
  lr: 0.015
  weight_decay: 0.1

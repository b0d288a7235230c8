# @package _global_
# Under a quarter of an hour on two CPU cores.
defaults:
  - override /data: fashion_mnist

encoder:
  grid: 3
method:
  prototypes: 30
  temperature: 0.3  # Softer predictions keep like prototypes near each other, for k-means to join.
optim:
  lr: 0.015
  weight_decay: 0.1

# @package _global_
method:
  hidden_dim: 256
  dim: 32
  prototypes: 30
optim:
  lr: 0.003

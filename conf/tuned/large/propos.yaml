# @package _global_
method:
  scatter_start_epoch: 10
optim:
  name: sgd
  lr: 0.05
  weight_decay: 0.0005
  exempt_biases_and_norms: false

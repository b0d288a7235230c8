# @package _global_
optim:
  name: lars
  lr: 0.6
  weight_decay: 0.000001
  exempt_biases_and_norms: false

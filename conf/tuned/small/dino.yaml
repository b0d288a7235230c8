# @package _global_
method:
  prototypes: 4096
optim:
  name: lars
  lr: 0.3
  weight_decay: 0.000001
  trust: 0.02
  trust_clip: true

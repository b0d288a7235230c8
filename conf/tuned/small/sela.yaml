# @package _global_
method:
  prototypes: 512
optim:
  name: lars
  lr: 0.6
  weight_decay: 0.000001
  trust: 0.02
  trust_clip: true

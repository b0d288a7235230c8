# @package _global_
optim:
  lr: 0.0005
  weight_decay: 0.04
  final_weight_decay: 0.4
  grad_clip: 3.0

# @package _global_
method:
  hidden_dim: 256
  dim: 32
  head_batch_norm: true
  prototypes: 30
  teacher_warmup_epochs: 5
  momentum: 0.9
optim:
  lr: 0.003

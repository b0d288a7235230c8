# @package _global_
method:
  hidden_dim: 256
  dim: 32
  head_batch_norm: true
  prototypes: 100
  temperature: 0.15
  teacher_temperature: 0.05
  teacher_warmup_epochs: 5
  momentum: 0.95
  koleo_weight: 0.02
train:
  epochs: 70

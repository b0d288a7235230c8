# @package _global_
method:
  hidden_dim: 256
  dim: 32
  prototypes: 50
  temperature: 0.2

# @package _global_
method:
  hidden_dim: 256
  dim: 32
  momentum: 0.9
  scatter_start_epoch: 5
  predictor_rate_factor: 1

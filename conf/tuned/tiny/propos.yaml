# @package _global_
method:
  hidden_dim: 256
  dim: 16
  prototypes: 20  # With only one per class, the first epochs' mistakes stay.
  momentum: 0.97
  predictor_rate_factor: 1
  scatter_weight: 0.2
  scatter_start_epoch: 0
  kmeans_iters: 10
  kmeans_restarts: 1
train:
  epochs: 60
  batch_size: 128
optim:
  weight_decay: 0.05

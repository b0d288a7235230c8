# @package _global_
# Grey images of up to 28 pixels, on a CPU. Tuned on the digits.
defaults:
  - override /encoder: tiny
  - override /views: digits

train:
  epochs: 90
optim:
  name: adamw
  lr: 0.02
  weight_decay: 0.2

by_method:
  swav:
    method: {hidden_dim: 256, dim: 32, prototypes: 50, temperature: 0.2}
  deepcluster:
    method: {hidden_dim: 256, dim: 32, prototypes: 40, temperature: 0.15}
  sela:
    method: {hidden_dim: 256, dim: 32, prototypes: 40, temperature: 0.15}
  dino:
    train: {epochs: 70}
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
  dinov2:
    method: {hidden_dim: 256, dim: 32, prototypes: 100, teacher_warmup_epochs: 5, momentum: 0.95}
    optim: {lr: 0.002}
  propos:
    train: {epochs: 60, batch_size: 128}
    optim: {weight_decay: 0.05}
    method:
      hidden_dim: 256
      dim: 16
      prototypes: 20  # With only one per class, early mistakes are never corrected.
      momentum: 0.97
      predictor_rate_factor: 1
      scatter_weight: 0.2
      scatter_start_epoch: 0
      kmeans_iters: 10
      kmeans_restarts: 1
  simclr:
    method: {hidden_dim: 256, dim: 32, temperature: 0.5}
  byol:
    method: {hidden_dim: 256, dim: 32, momentum: 0.97}
  distill:
    method: {cache_targets: true}
  capi:
    views:
      large: {count: 1}
      small: {count: 0}
    optim: {lr: 0.002}
    method: {prototypes: 100, momentum: 0.95, predicted_fraction: 0.25, predictor_depth: 2}

# @package _global_
# From scratch on small colour images, in a CPU's budget. Tuned on CIFAR-10 and EuroSAT.
defaults:
  - override /encoder: wide_colour
  - override /views: multicrop_24

train:
  epochs: 13
  batch_size: 256
optim:
  name: muon
  lr: 0.006
  momentum: 0.95
  warmup_epochs: 0.3
  schedule: linear
  weight_decay: 0.2
eval:
  cluster_method: auto
  size_factor: 1.33

fit:
  steps_per_epoch: 16
  images_per_prototype: 10
  images: 50000

by_method:
  swav:
    method:
      hidden_dim: 512
      dim: 64
      prototypes: 100
      freeze_epochs: 0
      code_weight: 0.25
      contrastive_weight: 1.0
      contrastive_temperature: 0.25
      neighbour_weight: 1.0
      neighbour_start_epoch: 4
  deepcluster:
    method: {hidden_dim: 512, dim: 64, prototypes: 100, temperature: 0.15}
  sela:
    method: {hidden_dim: 512, dim: 64, prototypes: 100, temperature: 0.15}
  dino:
    method:
      hidden_dim: 256
      dim: 64
      head_batch_norm: true
      prototypes: 300
      temperature: 0.15
      teacher_temperature: 0.05
      teacher_warmup_epochs: 1
      momentum: 0.95
      koleo_weight: 0.1
      freeze_epochs: 0
  dinov2:  # with encoder=vit_mini
    optim: {lr: 0.004, weight_decay: 0.05}
    method: {hidden_dim: 256, dim: 64, prototypes: 256, teacher_warmup_epochs: 1, momentum: 0.95, freeze_epochs: 0}
  propos:
    method:
      hidden_dim: 512
      dim: 64
      prototypes: 50
      momentum: 0.95
      predictor_rate_factor: 1
      scatter_weight: 0.2
      scatter_start_epoch: 0
      kmeans_iters: 10
      kmeans_restarts: 1
  simclr:
    method: {hidden_dim: 512, dim: 64, temperature: 0.25}
  byol:
    method: {hidden_dim: 512, dim: 64, momentum: 0.95}
  distill:
    train: {epochs: 40}
    views:
      large: {count: 1, jitter: 0.0, grey: 0.0}
      small: {count: 0}
    method: {cache_targets: true}  # The teacher would cost a hundred times as much as the student.
  capi:  # with encoder=vit_mini
    views:
      large: {count: 1, scale: [0.6, 1.0], jitter: 0.0, grey: 0.0}
      small: {count: 0}
    optim: {lr: 0.004, weight_decay: 0.05}
    method: {prototypes: 256, momentum: 0.95, predicted_fraction: 0.25, predictor_depth: 2}

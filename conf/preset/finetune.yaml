# @package _global_
# For an encoder that starts from weights, whichever preset the data picks.
defaults:
  - override /encoder: dinov2_small
  - override /views: finetune

train:
  epochs: 5
  batch_size: 128
optim:
  name: adamw
  lr: 0.006
  encoder_lr_factor: 0.01
  frozen_fraction: 0.5
  frozen_batch_norm: true
  warmup_epochs: 0.3
  weight_decay: 0.05
  grad_clip: null
eval:
  knn_k: 20
  cluster_method: auto

fit:
  view_size: [64, 224]
  steps_per_epoch: 16
  images_per_prototype: 10
  images: 4000
  rate_with_batch_norm: 1.5
  rate_without_batch_norm: 1.0

by_method:
  swav:
    method:
      hidden_dim: 512
      dim: 64
      prototypes: 30
      freeze_epochs: 0
      code_weight: 0.25
      contrastive_weight: 1.0
      neighbour_weight: 1.0
      neighbour_count: 20

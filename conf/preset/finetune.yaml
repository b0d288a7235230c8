# @package _global_
# For a pretrained encoder, whichever preset the data selects. Tuned for SwAV, on EuroSAT and CIFAR-10.
defaults:
  - override /encoder: dinov2_small
  - override /views: finetune

train:
  epochs: 5
  batch_size: 128
  cache_images: false
optim:
  name: adamw
  lr: 0.006
  momentum: 0.9
  encoder_lr_factor: 0.01  # `fit` replaces it
  frozen_fraction: 0.5
  frozen_batch_norm: true  # Updating the statistics alone lowers a ResNet's kNN on CIFAR-10 from 0.64 to 0.50.
  warmup_epochs: 0.3
  schedule: cosine
  weight_decay: 0.05
  grad_clip: null
eval:
  knn_k: 20
  cluster_on: encoder  # A new head, after so few steps, loses up to 11 points of accuracy.
  cluster_method: auto
  size_factor: 1.0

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
  deepcluster:
    method: {hidden_dim: 512, dim: 64, prototypes: 100}
  sela:
    method: {hidden_dim: 512, dim: 64, prototypes: 100}
  dino:
    method: {hidden_dim: 512, dim: 64, prototypes: 100, teacher_warmup_epochs: 1, momentum: 0.95, freeze_epochs: 0}
  dinov2:
    optim: {grad_clip: 3.0}
    method:
      hidden_dim: 512
      dim: 64
      prototypes: 100
      teacher_warmup_epochs: 1
      momentum: 0.9
      freeze_epochs: 0
      head_warmup_epochs: 1  # Published encoders come without their heads.
  propos:
    method: {hidden_dim: 512, dim: 64, prototypes: 100, momentum: 0.95, scatter_start_epoch: 1}
  simclr:
    method: {hidden_dim: 512, dim: 64, temperature: 0.2}
  byol:
    method: {hidden_dim: 512, dim: 64, momentum: 0.95}
  distill:
    views:
      large: {count: 1}
      small: {count: 0}
  capi:
    views:
      large: {count: 1, scale: [0.6, 1.0], jitter: 0.0, grey: 0.0, blur: 0.0, solarize: 0.0}
      small: {count: 0}
    method: {prototypes: 256, momentum: 0.95, predicted_fraction: 0.25, predictor_depth: 2}

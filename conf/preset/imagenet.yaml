# @package _global_
# For the imagenet_ experiments. The optimisers are those of each method's paper.
defaults:
  - override /encoder: resnet18
  - override /views: multicrop_224

train:
  epochs: 100
  batch_size: 256
optim:
  warmup_epochs: 10

fit:
  view_size: [32, 224]
  steps_per_epoch: 16
  images_per_prototype: 10

by_method:
  swav:
    optim: &lars {name: lars, lr: 0.6, weight_decay: 0.000001, exempt_biases_and_norms: false}
  deepcluster:
    optim: *lars
  sela:
    optim: *lars
  dino:
    optim: &adamw {name: adamw, lr: 0.0005, weight_decay: 0.04, final_weight_decay: 0.4, grad_clip: 3.0}
  dinov2:
    optim: *adamw
  propos:
    method: {scatter_start_epoch: 10}
    optim: {name: sgd, lr: 0.05, weight_decay: 0.0005, exempt_biases_and_norms: false}
  simclr:
    optim: {name: lars, lr: 0.3, weight_decay: 0.000001}
  byol:
    optim: {name: lars, lr: 0.2, weight_decay: 0.0000015}
  distill:
    views:
      large: {count: 1}
      small: {count: 0}
    optim: {name: muon, lr: 0.003, momentum: 0.95, weight_decay: 0.1, warmup_epochs: 1, schedule: linear}
  capi:
    views:
      large: {count: 1, scale: [0.6, 1.0], jitter: 0.0, grey: 0.0, blur: 0.0, solarize: 0.0}
      small: {count: 0}
    optim: {name: adamw, lr: 0.0005, weight_decay: 0.1}

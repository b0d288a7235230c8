# @package _global_
# For the cifar10_ experiments. The optimisers are those of solo-learn and of ProPos for CIFAR-10.
defaults:
  - override /encoder: resnet18
  - override /views: two_32

train:
  epochs: 200
  batch_size: 512
optim:
  warmup_epochs: 10
eval:
  knn_k: 200

fit:
  view_size: [32, 224]
  steps_per_epoch: 16
  images_per_prototype: 10

by_method:
  swav:
    method: {prototypes: 512}
    optim: &lars {name: lars, lr: 0.6, weight_decay: 0.000001, trust: 0.02, trust_clip: true}
  deepcluster:
    method: {prototypes: 512}
    optim: *lars
  sela:
    method: {prototypes: 512}
    optim: *lars
  dino:
    method: {prototypes: 4096}
    optim: {name: lars, lr: 0.3, weight_decay: 0.000001, trust: 0.02, trust_clip: true}
  dinov2:
    method: {prototypes: 4096}
    optim: {name: adamw, lr: 0.0005, weight_decay: 0.04, final_weight_decay: 0.4, grad_clip: 3.0}
  propos:
    method: {scatter_start_epoch: 10}
    optim: {name: sgd, lr: 0.05, weight_decay: 0.0005, exempt_biases_and_norms: false}
  simclr:
    method: {dim: 256, temperature: 0.2}
    optim: {name: lars, lr: 0.4, weight_decay: 0.0001, trust: 0.02, trust_clip: true}
  byol:
    method: {momentum: 0.99}
    optim: {name: lars, lr: 1.0, weight_decay: 0.00001, trust: 0.02, trust_clip: true}
  distill:
    views:
      large: {count: 1}
      small: {count: 0}
    optim: {name: muon, lr: 0.003, momentum: 0.95, weight_decay: 0.1, warmup_epochs: 1, schedule: linear}
  capi:
    views:
      large: {count: 1, scale: [0.6, 1.0], jitter: 0.0, grey: 0.0, blur: 0.0, solarize: 0.0}
      small: {count: 0}
    method: {prototypes: 4096}
    optim: {name: adamw, lr: 0.0005, weight_decay: 0.1}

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

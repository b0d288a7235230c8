# @package _global_
# ResNet-18, meant for five minutes on one H100. It has never run on a GPU, so its epochs and lr are estimates.
defaults:
  - override /data: cifar10
  - override /preset: cifar
  - override /method: propos

train:
  epochs: 120
  compile: true
  cuda_graphs: true
views:
  large:
    scale: [0.2, 1.0]
eval:
  every: 0
by_method:
  propos:
    method: {hidden_dim: 2048, momentum: 0.99, scatter_start_epoch: 30, kmeans_iters: 10}
    optim: {lr: 0.15, weight_decay: 0.0007, warmup_epochs: 5}

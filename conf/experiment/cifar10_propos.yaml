# @package _global_
# ResNet-18 for 200 epochs, on one GPU. docs/measurements.md lists how the published recipe differs.
defaults:
  - override /data: cifar10
  - override /preset: cifar
  - override /method: propos

by_method:
  propos:
    views: {large: {scale: [0.08, 1.0]}}
    optim: {final_lr_fraction: 0.0}

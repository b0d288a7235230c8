# @package _global_
# ResNet-18 for 200 epochs, on one GPU.
defaults:
  - override /data: cifar10
  - override /preset: cifar
  - override /method: sela

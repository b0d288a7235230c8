# @package _global_
# Photographs.
defaults:
  - override /encoder: resnet18
  - override /views: multicrop_224

optim:
  warmup_epochs: 10

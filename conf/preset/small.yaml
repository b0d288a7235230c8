# @package _global_
# Colour images of about 32 pixels.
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

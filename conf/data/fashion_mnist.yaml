# @package _global_
defaults:
  - override /preset: tiny
  - override /views: fashion_mnist

data:
  _target_: equipart_data.load_fashion_mnist
  root: data
  download: false  # true lets torchvision fetch it into root
train:
  epochs: 12

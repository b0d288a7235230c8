# @package _global_
defaults:
  - override /preset: small

data:
  _target_: equipart_data.load_cifar10
  root: data
  download: false  # true lets torchvision fetch it into root

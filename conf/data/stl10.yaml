# @package _global_
defaults:
  - override /preset: small
  - override /views: multicrop_96

data:
  _target_: equipart_data.load_stl10
  root: data
  download: false  # true lets torchvision fetch it into root

# @package _global_
# Grey images of up to 28 pixels, on a CPU.
defaults:
  - override /encoder: tiny
  - override /views: digits

train:
  epochs: 60

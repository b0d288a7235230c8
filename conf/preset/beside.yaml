# @package _global_
# A small network from scratch, beside a frozen encoder. Its cost for each image is in proportion to that encoder's.
defaults:
  - cpu
  - _self_
  - override /encoder: tiny_colour

train:
  epochs: 20
  batch_size: 128
  cache_images: true
optim:
  lr: 0.016
  warmup_epochs: 0.6
fit:
  images: null
by_method:
  swav:
    method: {neighbour_start_epoch: 6}

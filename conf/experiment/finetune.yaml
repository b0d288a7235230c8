# @package _global_
# Adapts a pretrained encoder to a folder: short, at a low rate, and lower still for the encoder.
defaults:
  - override /data: folder
  - override /encoder: dinov2_small
  - override /views: two_224

train:
  epochs: 20
  batch_size: 128
views:
  large:
    scale: [0.4, 1.0]
    brightness: 0.4
    contrast: 0.4
    saturation: 0.2
    hue: 0.1
method:
  prototypes: 100
optim:
  name: adamw
  lr: 0.002
  encoder_lr_factor: 0.01
  warmup_epochs: 2
  weight_decay: 0.04
  final_weight_decay: null
  exempt_biases_and_norms: true
  grad_clip: 3.0

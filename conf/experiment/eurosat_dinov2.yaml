# @package _global_
# DINOv2 from scratch on satellite tiles, with a ViT that a CPU can train. Give the tiles as data.root.
defaults:
  - override /data: folder
  - override /preset: cpu
  - override /method: dinov2
  - override /encoder: vit_mini
  - override /views: two_24

# Land cover is told by texture and colour: so small patches, close crops, and little colour augmentation.
encoder:
  patch_size: 4
views:
  large: {size: 20, scale: [0.1, 0.5], brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.02, grey: 0.0}
train:
  epochs: 16
  batch_size: 128
optim:
  schedule: cosine
  warmup_epochs: 0.5
method:
  first_teacher_temperature: 0.03
  teacher_temperature: 0.03
  koleo_weight: 1.0
eval:
  size_factor: 1.6

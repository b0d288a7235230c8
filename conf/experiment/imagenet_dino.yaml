# @package _global_
# The published settings for ViT-S/16 (Caron et al. 2021), for 16 GPUs. Needs the timm extra.
defaults:
  - override /data: folder
  - override /method: dino
  - override /encoder: vit_small
  - override /views: dino_224

train:
  epochs: 300
  batch_size: 1024
method:
  targets: centre
  koleo_weight: 0.0

# @package _global_
# After the published settings for ViT-S/16 (Caron et al. 2021), for 16 GPUs. See docs/measurements.md.
# Needs the timm extra.
defaults:
  - override /data: folder
  - override /preset: imagenet
  - override /method: dino
  - override /encoder: vit_small
  - override /views: dino_224

encoder:
  crop_fraction: 0.875
train:
  epochs: 300
  batch_size: 1024
method:
  targets: centre
  koleo_weight: 0.0
by_method:
  dino:
    optim: {final_lr_fraction: 0.0005}  # 1e-6 at this batch size
    eval: {knn_temperature: 0.07}

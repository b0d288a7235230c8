# @package _global_
# The published settings for ViT-L/16 on ImageNet-1k (Oquab et al. 2023), for 32 GPUs. Needs the timm extra.
# Unlike them, it does not cut the patch embedding's rate to a fifth.
defaults:
  - override /data: folder
  - override /preset: imagenet
  - override /method: dinov2
  - override /encoder: vit_small
  - override /views: dino_224

encoder:
  name: timm:vit_large_patch16_224
  crop_fraction: 0.875
  drop_path_rate: 0.3
  init_values: 0.00001  # LayerScale
views:
  first: {scale: [0.32, 1.0]}
  second: {scale: [0.32, 1.0]}
  small: {scale: [0.05, 0.32]}
train:
  epochs: 200  # The published 100 "epochs" are 1,250 steps of 2,048 images each.
  batch_size: 2048
method:
  prototypes: 65536
  koleo_weight: 0.2  # The published 0.1 is on the sum over the two global views, and ours is on their mean.
  teacher_warmup_epochs: 60
  freeze_epochs: 2
optim:
  lr: 0.000707  # 0.004 x sqrt(2048 / 1024) at this batch size
  final_lr_fraction: 0.000177
  warmup_epochs: 20
  layer_decay: 0.9

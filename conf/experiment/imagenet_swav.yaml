# @package _global_
# The published settings (Caron et al. 2020), for 64 GPUs. For a batch of 256 they are optim.lr=0.6
# optim.warmup_epochs=0 method.queue_length=3840.
defaults:
  - override /data: folder
  - override /preset: imagenet
  - override /method: swav
  - override /encoder: resnet50

encoder:
  crop_fraction: 0.875
train:
  epochs: 800
  batch_size: 4096
by_method:
  swav:
    optim: {lr: 0.3, first_lr_fraction: 0.0625}  # from 0.3 up to 4.8 at this batch size

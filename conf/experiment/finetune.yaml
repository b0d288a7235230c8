# @package _global_
# Adapts a pretrained encoder to a folder. The recipe is preset/finetune.yaml.
defaults:
  - override /data: folder
  - override /preset: finetune
  - override /encoder: dinov2_small
  - override /views: finetune

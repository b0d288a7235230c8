# @package _global_
# What `equipart cluster` finds, and a network that is trained on the folder where it adds to that. The recipe is
# preset/beside.yaml, or preset/finetune.yaml with an encoder= that has weights.
defaults:
  - override /data: folder
  - override /preset: beside
  - override /encoder: tiny_colour
  - override /views: multicrop_24

eval:
  frozen_encoder: hf:facebook/dinov2-small
  every: 0

# @package _global_
# Trains DINOv2-small on with its own method, after a warm-up of new heads. The recipe is preset/finetune.yaml.
defaults:
  - override /data: folder
  - override /preset: finetune
  - override /method: dinov2
  - override /encoder: dinov2_small
  - override /views: finetune

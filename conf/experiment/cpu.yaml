# @package _global_
# From scratch on small colour images, with any data=, in a CPU's budget. The recipe is preset/cpu.yaml.
defaults:
  - override /data: folder
  - override /preset: cpu
  - override /encoder: wide_colour
  - override /views: multicrop_24

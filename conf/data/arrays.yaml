# @package _global_
defaults:
  - override /preset: small

data:
  _target_: equipart_data.load_arrays
  root: ???  # a folder with train.npz, and optionally test.npz

# @package _global_
defaults:
  - override /preset: tiny

data:
  _target_: equipart_data.load_digits

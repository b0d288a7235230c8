# @package _global_
# About a quarter of an hour on two CPU cores.
defaults:
  - override /data: fashion_mnist

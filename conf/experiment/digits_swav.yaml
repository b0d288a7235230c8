# @package _global_
# About a minute on two CPU cores.
defaults:
  - override /data: digits
  - override /method: swav

# @package _global_
defaults:
  - override /preset: large

data:
  _target_: equipart_data.load_folder
  root: ???  # a folder of images, or a text or CSV list of paths
  labels: null  # null takes them from class folders or a label column, if there are any; they never reach training
  background: white  # under transparent pixels
  value_range: null  # of deep images, as [0, 4095] for 12 bits
  cache: null  # a folder for resized copies, which spare a machine with few cores the decoding

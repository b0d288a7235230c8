# @package _global_
defaults:
  - override /preset: large

data:
  _target_: equipart_data.load_folder
  root: ???  # a folder of images, a table of paths or ids, zip, tar or Parquet shards, or a URL such as s3://bucket/set
  image_root: null  # where a table's images are, if not beside it
  image_column: null  # of several columns or WebDataset fields of images, the one to use
  labels: null  # null takes them from class folders or a label column, if there are any; never used in training
  background: auto  # behind transparent pixels: a colour, or auto for white, and grey behind a white figure
  value_range: source  # for images with more than 8 bits: source measures each band's range; or a pair, as [0, 4095]
  bands: null  # all, or band numbers from 0 such as [3, 2, 1]; null reads what a viewer shows
  suffixes: null  # use only such files of a folder, as [.tif]
  cache: null  # a folder for resized copies, which saves decoding time on a machine with few cores

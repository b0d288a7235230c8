# Handwriting varies in slant, size and stroke, but is never mirrored.
defaults:
  - crop@large
  - _self_

large:
  size: 16
  count: 2
  rotation: 15
  shear: 15
  zoom: [0.85, 1.15]
  shift: 0.1
  elastic: 0.05
  gamma: [0.6, 1.6]

# Handwriting varies in slant, size and stroke, but is never mirrored.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  role: global
  size: 12
  count: 2
  rotation: 15
  shear: 15
  zoom: [0.85, 1.15]
  shift: 0.1
  elastic: 0.08
  gamma: [0.3, 3.0]
  jitter: 0.8
  brightness: 0.6
  contrast: 0.6
  blur: 0.7
  blur_sigma: [0.5, 1.3]

# Partial crops link styles that differ elsewhere, such as a 1 with and without a foot. No role is set, so this
# view is global if it has the size of the large one.
small:
  size: 12
  count: 1
  scale: [0.35, 0.7]
  ratio: [0.7, 2.0]
  rotation: 15
  gamma: [0.3, 3.0]

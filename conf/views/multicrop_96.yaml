# For images of about 96 pixels, such as STL-10's.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  role: global
  size: 96
  count: 2
  scale: [0.2, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

small:
  role: local
  size: 48
  count: 4
  scale: [0.05, 0.2]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

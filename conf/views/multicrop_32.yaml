# For images of about 32 pixels, which need no blur.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  role: global
  size: 32
  count: 2
  scale: [0.25, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

small:
  role: local
  size: 16
  count: 4
  scale: [0.08, 0.3]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

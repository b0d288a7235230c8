# Two crops with SwAV's colour augmentation.
defaults:
  - crop@large
  - _self_

large:
  role: global
  size: 224
  count: 2
  scale: [0.14, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
  grey: 0.2
  blur: 0.5

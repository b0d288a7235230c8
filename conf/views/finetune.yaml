# For pretrained weights: mild colour augmentation, which preserves the encoder's colour features.
defaults:
  - crop@large
  - _self_

large:
  role: global
  size: 224
  count: 2
  scale: [0.4, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.3
  contrast: 0.3
  saturation: 0.3
  hue: 0.05
  grey: 0.1
  blur: 0.0

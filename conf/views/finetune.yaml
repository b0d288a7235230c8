# For pretrained weights: mild colours, which keep what the encoder knows about them.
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
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.03
  grey: 0.0
  blur: 0.0

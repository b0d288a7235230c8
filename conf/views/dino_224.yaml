# DINO's views.
defaults:
  - crop@first
  - crop@second
  - crop@small
  - _self_

first:
  role: global
  size: 224
  scale: [0.4, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey: 0.2
  blur: 1.0

second:
  role: global
  size: 224
  scale: [0.4, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey: 0.2
  blur: 0.1
  solarize: 0.2

small:
  role: local
  size: 96
  count: 8
  scale: [0.05, 0.4]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
  grey: 0.2
  blur: 0.5

# The smallest size at which objects stay recognisable: the cost is quadratic in the size.
defaults:
  - crop@large
  - _self_

large:
  role: global
  size: 24
  count: 2
  scale: [0.2, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

# As small as still shows a thing's kind, since the work grows with the square of the size.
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

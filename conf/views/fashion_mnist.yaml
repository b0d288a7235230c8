# Centred grey product photographs. Intensity changes are mild enough to keep the fabric's texture.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  role: global
  size: 24
  count: 2
  scale: [0.4, 1.0]
  ratio: [0.85, 1.18]
  flip: 0.5
  gamma: [0.5, 2.0]
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4

small:
  role: local
  size: 12
  count: 2
  scale: [0.1, 0.3]
  flip: 0.5
  gamma: [0.5, 2.0]

# Centred grey product photographs. Shade says little about the kind of garment, so it varies widely.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  size: 24
  count: 2
  scale: [0.4, 1.0]
  ratio: [0.85, 1.18]
  flip: 0.5
  gamma: [0.3, 3.0]
  jitter: 0.8
  brightness: 0.6
  contrast: 0.6

small:
  size: 16
  count: 2
  scale: [0.15, 0.4]
  flip: 0.5
  gamma: [0.3, 3.0]

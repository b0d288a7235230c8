# Centred grey product photographs.
defaults:
  - crop@large
  - _self_

large:
  size: 20
  count: 2
  scale: [0.5, 1.0]
  flip: 0.5
  gamma: [0.5, 2.0]

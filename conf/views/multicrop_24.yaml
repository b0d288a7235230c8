# For a CPU's budget. A local view costs a third of a global one, and teaches nearly as much.
defaults:
  - crop@large
  - crop@small
  - _self_

large:
  role: global
  size: 24
  count: 2
  scale: [0.3, 1.0]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

small:
  role: local
  size: 12
  count: 4
  scale: [0.1, 0.5]
  flip: 0.5
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2

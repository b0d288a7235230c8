defaults:
  - digits
  - _self_

large:
  size: 16
small:
  size: 16

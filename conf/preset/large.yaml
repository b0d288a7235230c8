# @package _global_
# Photographs, on a GPU. SwAV learns as in the preset cpu, and the other methods as published.
defaults:
  - imagenet
  - _self_

eval:
  cluster_method: auto
by_method:
  swav:
    method: {freeze_epochs: 0, code_weight: 0.25, contrastive_weight: 1.0}
    optim:
      name: muon
      lr: 0.003
      momentum: 0.95
      weight_decay: 0.1
      exempt_biases_and_norms: true
      warmup_epochs: 1
      schedule: linear

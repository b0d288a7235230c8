# @package _global_
# Colour images of about 32 pixels, on a GPU. SwAV learns as in the preset cpu, and the other methods as published.
defaults:
  - cifar
  - _self_

eval:
  cluster_method: auto
by_method:
  swav:
    method: {prototypes: 100, freeze_epochs: 0, code_weight: 0.25, contrastive_weight: 1.0}
    optim: {name: muon, lr: 0.003, momentum: 0.95, weight_decay: 0.1, warmup_epochs: 1, schedule: linear}

name: muon
lr: 0.006
weight_decay: 0.2
final_weight_decay: null
exempt_biases_and_norms: true
momentum: 0.95

name: sgd
lr: 0.05
weight_decay: 0.0005
final_weight_decay: null
exempt_biases_and_norms: false
momentum: 0.9

name: adamw
lr: 0.001
weight_decay: 0.01
final_weight_decay: null
exempt_biases_and_norms: true
momentum: 0.9

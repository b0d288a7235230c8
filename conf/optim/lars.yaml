name: lars
lr: 0.6
weight_decay: 0.000001
final_weight_decay: null
exempt_biases_and_norms: false
momentum: 0.9
trust: 0.001
trust_clip: false

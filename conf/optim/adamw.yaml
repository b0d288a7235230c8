name: adamw
lr: 0.001
weight_decay: 0.01
exempt_biases_and_norms: true

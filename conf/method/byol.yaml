_target_: equipart.methods.BYOL
hidden_dim: 4096
dim: 256
momentum: 0.996  # initial EMA momentum of the teacher; it rises to 1
predictor_rate_factor: 1  # learning-rate multiplier

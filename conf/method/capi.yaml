_target_: equipart.methods.CAPI  # needs a ViT, such as encoder=vit_small
prototypes: 16384
temperature: 0.12
eps: 0.06  # entropy regularisation of Sinkhorn; lower gives sharper targets
sinkhorn_iters: 3
momentum: 0.999  # initial EMA momentum of the teacher; it rises to 1
mask_ratio: 0.65  # the fraction of a view's patches that the student does not see
predicted_fraction: 0.05  # of those
predictor_depth: 6  # half of the encoder's, as published
clustering_rate_factor: 0.5  # learning-rate multiplier

_target_: equipart.methods.SwAV
hidden_dim: 2048
dim: 128
prototypes: 3000
temperature: 0.1
eps: 0.05  # entropy regularisation of Sinkhorn; lower gives sharper codes
sinkhorn_iters: 3
prior_exponent: 0.0  # prototype k gets mass in proportion to 1 / k**exponent; 0 is uniform
freeze_epochs: 1  # the prototypes are frozen for this long
queue_length: 0  # per global view; 0 is no queue
queue_start_epoch: 15

# Extra loss terms for short runs, not in the paper. Most presets turn them on.
code_weight: 1.0  # the swapped-prediction loss
contrastive_weight: 0.0  # decoupled InfoNCE between views
contrastive_temperature: 0.2  # for both contrastive terms
neighbour_weight: 0.0  # InfoNCE with a nearest neighbour as the positive (NNCLR)
neighbour_count: 10
neighbour_start_epoch: 1

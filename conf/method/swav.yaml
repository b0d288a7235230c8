_target_: equipart.methods.SwAV
hidden_dim: 2048
dim: 128
prototypes: 3000
temperature: 0.1
eps: 0.05  # of Sinkhorn; lower gives sharper codes
sinkhorn_iters: 3
prior_exponent: 0.0  # above 0, prototype k gets a share in proportion to 1 / k**exponent
freeze_epochs: 1  # of the prototypes
queue_length: 0  # per large view
queue_start_epoch: 15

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

# Terms beyond the paper's, for short runs. The presets cpu and finetune turn them on.
code_weight: 1.0  # of SwAV's own term
contrastive_weight: 0.0  # of telling an image's views from those of other images
contrastive_temperature: 0.2  # also for the neighbours
neighbour_weight: 0.0  # of pulling an image towards one of its nearest neighbours
neighbour_count: 10
neighbour_start_epoch: 1

_target_: equipart.methods.SeLa
hidden_dim: 2048
dim: 128
heads: 3
prototypes: 3000  # per head
temperature: 0.1
eps: 0.04  # entropy regularisation of Sinkhorn
sinkhorn_iters: 30
prior_exponent: 0.0  # prototype k gets mass in proportion to 1 / k**exponent; 0 is uniform

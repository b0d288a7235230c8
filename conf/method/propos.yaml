_target_: equipart.methods.ProPos
hidden_dim: 4096
dim: 256
prototypes: null  # number of k-means clusters; null is `clusters`, as published
momentum: 0.996  # initial EMA momentum of the teacher; it rises to 1
noise: 0.001  # standard deviation of the noise on the student's embedding
predictor_rate_factor: 10  # learning-rate multiplier
scatter_weight: 0.1
scatter_start_epoch: 50
temperature: 0.5
kmeans_iters: 30
kmeans_restarts: 3

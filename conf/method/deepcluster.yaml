_target_: equipart.methods.DeepCluster
hidden_dim: 2048
dim: 128
heads: 3
prototypes: 3000  # per head
temperature: 0.1
kmeans_iters: 10

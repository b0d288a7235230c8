_target_: equipart.methods.SimCLR
hidden_dim: 2048
dim: 128
temperature: 0.1

_target_: equipart.methods.DINO
hidden_dim: 2048
dim: 256
head_batch_norm: false
prototypes: 65536
temperature: 0.1
first_teacher_temperature: 0.04
teacher_temperature: 0.07
teacher_warmup_epochs: 30
momentum: 0.996  # initial EMA momentum of the teacher; it rises to 1
targets: sinkhorn  # or centre
sinkhorn_iters: 3
prior_exponent: 0.0  # prototype k gets mass in proportion to 1 / k**exponent; 0 is uniform
centre_momentum: 0.9
koleo_weight: 0.1
freeze_epochs: 1  # the prototypes are frozen for this long

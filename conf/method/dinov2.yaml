_target_: equipart.methods.DINOv2  # needs a ViT, such as encoder=vit_small
hidden_dim: 2048
dim: 256
prototypes: 65536
temperature: 0.1
first_teacher_temperature: 0.04
teacher_temperature: 0.07
teacher_warmup_epochs: 30
momentum: 0.992  # initial EMA momentum of the teacher; it rises to 1
sinkhorn_iters: 3
koleo_weight: 0.1
freeze_epochs: 1  # the prototypes are frozen for this long
patch_weight: 1.0
mask_probability: 0.5  # for each of the student's global views
mask_ratio: [0.1, 0.5]  # the fraction of a masked view's patches that are hidden
separate_head: false  # give the patches their own head and prototypes
head_warmup_epochs: 0  # the encoder is frozen for this long

name: timm:vit_small_patch16_224
pretrained: false
weights: null  # a file, or a run
drop_path_rate: 0.1

# A ViT of half a million weights, for images of about 32 pixels on a CPU. Needs the timm extra.
name: timm:vit_tiny_patch16_224
pretrained: false
weights: null  # a file, or a run
img_size: 32
patch_size: 8
embed_dim: 96
depth: 4
num_heads: 3

name: hf:facebook/dinov2-small
pretrained: true
weights: null  # a file, or a run

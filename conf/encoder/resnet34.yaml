name: resnet34
pretrained: false  # true downloads torchvision's weights
weights: null  # a file, or a run
small_stem: null  # a 3 x 3 stem without pooling; null: on for views up to 64 pixels, unless pretrained

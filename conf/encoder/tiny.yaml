name: tiny
weights: null  # a file, or a run
widths: [32, 64, 128, 128]
strides: [1, 2, 2, 1]
grid: 1  # the last layer is pooled to grid x grid cells

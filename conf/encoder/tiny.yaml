name: tiny
weights: null  # a file, or a run
widths: [32, 64, 128]
strides: [2, 2, 2]
grid: 2  # the last layer is pooled to grid x grid cells

name: tiny
pretrained: false
weights: null  # a file, or a run
fixed_stem: true  # start with fixed filters that whiten 3 x 3 patches
widths: [64, 96, 160, 320]
strides: [2, 2, 1, 2]
grid: 1  # the last layer is pooled to grid x grid cells

_target_: equipart.methods.Distill
teacher: hf:facebook/dinov2-small  # as for `equipart cluster --encoder`
teacher_size: null  # pixels a side; null is its own
hidden_dim: null  # of the head that maps the student's features to the teacher's; null is a linear map
cache_targets: false  # the teacher sees each image once, and whole, in place of every global view

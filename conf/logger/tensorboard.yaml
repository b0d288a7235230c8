# TensorBoard alone, as by default. It turns off the logger of a run that is resumed.
_target_: null

# Your own expression in d = |x_i - x_j| / width.
_target_: ksse.Affinity
formula: ???
width: 1.0
clip: null

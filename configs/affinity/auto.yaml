# The protocol's own: a Gaussian of width 2, or the paper's affinity under protocol=paper.
_target_: null # or a class of your own
width: null
clip: null

# The protocol's own: a Gaussian of width 2, or the paper's affinity under protocol=paper.
width: null
clip: null

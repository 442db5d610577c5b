# Scaled features, every labelled sample, and a head fitted to convergence.
name: default
penalty: null # null chooses it on validation
recipe: null

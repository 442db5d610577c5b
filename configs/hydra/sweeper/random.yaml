# Random search over the swept keys. Seeds and conditions are not drawn: each draw runs them all.
budget: ??? # jobs, at most
seed: 0 # of the draws
params: null

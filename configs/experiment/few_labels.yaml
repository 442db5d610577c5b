# @package _global_
# Accuracy against the number of labels, on any data: ksse experiment=few_labels data=...
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      labels_per_class: 1,2,5,10,20
      seed: 0,1,2

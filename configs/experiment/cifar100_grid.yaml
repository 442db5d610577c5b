# @package _global_
# The paper's axes at a size for a laptop: ksse experiment=cifar100_grid
defaults:
  - override /data: cifar100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      graph.size: 2000,3000
      graph.column_weight: 28,48
      graph.thawed_per_class: 5,10
      seed: 0,1,2

# @package _global_
# The paper's 36 cells: ksse experiment=imagenet_paper data.path=IMAGENET
defaults:
  - override /data: imagenet
  - override /protocol: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      graph.size: 20000,25000,30000,45000
      graph.column_weight: 28,34,48
      graph.thawed_per_class: 5,10,15

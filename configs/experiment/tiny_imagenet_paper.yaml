# @package _global_
# The paper's 36 cells on 200 classes: ksse experiment=tiny_imagenet_paper data.path=TINY_IMAGENET
defaults:
  - override /data: tiny_imagenet
  - override /protocol: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      graph.size: 20000,25000,30000,45000
      graph.column_weight: 28,34,48
      # Five times the paper's counts, so that a fifth of the classes thaw as many nodes.
      graph.thawed_per_class: 25,50,75

# The main job. docs/configuration.md describes every key.
defaults:
  - base
  - data: digits
  - backbone: efficientnet_b4
  - graph: qc
  - affinity: auto
  - solver: exact
  - protocol: default
  - surgery: null
  - _self_
  - experiment: null

test: auto # auto scores test in a single run, and validation alone in a sweep
cache_dir: null
labels_per_class: null # keep this many labels; the other training rows become unlabelled
validation:
  fraction: 0.2
  limit: 10000
extraction:
  accelerator: auto
  devices: 1
  batch_size: null
  workers: null

# Any classifier with fit and predict_proba can join; null drops one.
methods:
  ksse:
    _target_: ksse.KSSEClassifier
    mode: transductive
  ksse_inductive:
    _target_: ksse.KSSEClassifier
    mode: inductive
  self_consistent:
    _target_: ksse.SelfConsistentClassifier
    mode: transductive
    n_neighbours: 12
    n_components: 256
    operator: bethe_hessian
  linear_probe:
    _target_: ksse.LinearProbe
  knn:
    _target_: ksse.WeightedKNN
  backbone_classifier: auto # its own last layer, if it was trained on all of the data's classes
unsaved_methods: [knn] # left out of model.pt; k-NN would hold every training row

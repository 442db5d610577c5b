# The main job. docs/configuration.md describes every key.
defaults:
  - base
  - data: digits
  - backbone: efficientnet_b4
  - graph: qc
  - affinity: paper
  - solver: exact
  - protocol: default
  - surgery: null
  - _self_
  - experiment: null

test: auto # auto scores test in a single run, and validation alone in a sweep
device: auto
cache_dir: null
labels_per_class: null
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
  linear_probe:
    _target_: ksse.estimators.baselines.LinearProbe
  knn:
    _target_: ksse.estimators.baselines.WeightedKNN
save_baselines: [linear_probe] # these join KSSE in model.pt

# `ksse audit`. docs/audit.md describes each row of its table.
defaults:
  - base
  - data: digits
  - backbone: efficientnet_b4
  - _self_

seeds: 5 # how many, counted from `seed`

# On ImageNet these are the paper's sizes of 20,000, 30,000 and 45,000 nodes.
grid:
  _target_: ksse.AuditGrid
  column_weight: [28, 34, 48]
  nodes_per_class: [20, 30, 45]
  thawed_per_class: [5, 10, 15]
  fit_to_data: true # scales the counts per class to the rows at hand; false takes them as given
fft:
  _target_: ksse.solver.fft.FFTSolver
  k_mode: 5
surgery:
  _target_: ksse.analysis.Surgery
  proposals: 2000
  longest_cycle: 4
  channels: 8

backend: auto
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

# `ksse extract`: fill the feature cache, so that runs and sweeps find their features ready.
defaults:
  - data: digits
  - backbone: efficientnet_b4
  - _self_

device: auto
trainer: {}
cache_dir: null
output_path: null # also write the features to this .npz file
extraction:
  accelerator: auto
  devices: -1 # every GPU, or one CPU process
  batch_size: null
  workers: null

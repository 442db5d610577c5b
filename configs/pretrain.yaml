# `ksse pretrain`. These defaults are ours; the pretrain_*.yaml files hold recipes for public data.
defaults:
  - base
  - data: digits
  - backbone: resnet18
  - _self_

backbone:
  pretrained: false
  size: null # null is the images' own size if they are small and alike, else the model's
  crop: null # new weights are evaluated on the whole image
  small_stem: auto # a 3 x 3 stem without stride or pooling; auto: for a ResNet up to 64 px
  model_kwargs: {} # for timm.create_model

projector:
  widths: [2048, 1000]
  mu: 1.0
  onto: ball # the authors' code; sphere is the paper's

augmentation:
  crop_scale: [0.2, 1.0]
  crop_ratio: [0.75, 1.3333333333333333]
  flip_probability: 0.5
  jitter: [0.4, 0.4, 0.4, 0.1] # brightness, contrast, saturation, hue
  jitter_probability: 0.8
  grayscale_probability: 0.2
  blur_probability: 0.0
  blur_sigma: [0.1, 2.0]

training:
  loss: spectral # or infonce
  temperature: 0.5 # infonce only
  epochs: 50
  warmup_epochs: 5
  batch_size: 256 # over all devices
  optimizer: sgd # or adamw
  learning_rate: 0.03 # at its peak; a cosine then takes it to zero
  momentum: 0.9
  weight_decay: 0.0005

monitor:
  knn_every: 5 # epochs
  knn_images: 5000 # labelled training images that vote
  checkpoint_seconds: 60

probe:
  images: 10000 # labelled training images; null takes all
  views: 8 # of each held-out image, for the vote and the estimates
  test: false # true scores the test split too

validation: # held out of pretraining, unless the data has a validation split
  fraction: 0.1
  limit: 1000

compute:
  accelerator: auto
  devices: 1 # -1 takes every GPU
  workers: null

cache_dir: null
checkpoint_path: null # measure this earlier run's encoder on the data, and train nothing

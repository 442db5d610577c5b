# The recipe of HaoChen et al. (2021): ksse pretrain -cn pretrain_cifar10
# Ours: the 1,000 images held out of pretraining, mixed precision, the monitor and the probe.
defaults:
  - pretrain
  - override data: cifar10
  - _self_

backbone:
  name: resnet18
  size: 32
  small_stem: true
  model_kwargs: { zero_init_last: false }
projector:
  widths: [2048, 1000]
  mu: 1.0
  onto: ball
augmentation:
  crop_scale: [0.2, 1.0]
  flip_probability: 0.5
  jitter: [0.4, 0.4, 0.4, 0.1]
  jitter_probability: 0.8
  grayscale_probability: 0.2
training:
  epochs: 800
  warmup_epochs: 10
  batch_size: 512
  optimizer: sgd
  learning_rate: 0.06
  momentum: 0.9
  weight_decay: 0.0005
probe:
  images: null

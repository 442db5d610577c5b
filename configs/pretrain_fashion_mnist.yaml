# A small network that a CPU trains in minutes: ksse pretrain -cn pretrain_fashion_mnist
# Every setting is ours.
defaults:
  - pretrain
  - override data: fashion_mnist
  - _self_

backbone:
  name: resnet18
  size: 28
  small_stem: false
  model_kwargs:
    stem_type: deep
    stem_width: 16
    layers: [1, 1, 1, 1]
    channels: [32, 64, 128, 256]
    zero_init_last: false
projector:
  widths: [512, 128]
  mu: 30.0
augmentation:
  crop_scale: [0.5, 1.0]
  jitter: [0.8, 0.8, 0.0, 0.0]
training:
  temperature: 0.1
  epochs: 16
  warmup_epochs: 0.5
  batch_size: 128
  optimizer: adamw
  learning_rate: 0.006
  weight_decay: 0.05
monitor:
  knn_every: 2

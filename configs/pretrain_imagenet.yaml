# ksse pretrain -cn pretrain_imagenet data.path=DIR compute.devices=-1
# From HaoChen et al. (2021) and their code, except where marked as ours.
defaults:
  - pretrain
  - override data: imagenet
  - _self_

backbone:
  name: resnet50
  size: 224
  crop: 0.875 # ours; for plain images, not for views
  small_stem: false
projector:
  widths: [8192, 8192, 8192]
  mu: 10.0
augmentation:
  blur_probability: 0.5
training: # the cosine schedule is ours
  epochs: 100
  warmup_epochs: 0
  batch_size: 384
  learning_rate: 0.075 # the authors' base rate of 0.05, times 384 / 256
  weight_decay: 0.0001
monitor: # ours
  knn_images: 50000
  checkpoint_seconds: 900
probe: # ours; for a probe on every label, give backbone.pt to `ksse`
  images: 100000
  views: 4
validation: # ours
  limit: 10000

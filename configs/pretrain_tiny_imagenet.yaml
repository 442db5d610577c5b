# ksse pretrain -cn pretrain_tiny_imagenet data.path=DIR
# The authors publish no config for Tiny-ImageNet. Using CIFAR-10's is our choice, and untuned.
defaults:
  - pretrain_cifar10
  - override data: tiny_imagenet
  - _self_

backbone:
  size: 64 # ours: the images' own size
projector:
  mu: 10.0 # ours, from the paper's 1, 3 and 10
augmentation:
  blur_probability: 0.5 # the authors' code, for images above 32 px
validation:
  limit: 2000 # ours

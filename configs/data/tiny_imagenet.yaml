# Tiny-ImageNet as unpacked. Its val/ is the test split, since test/ has no labels.
defaults:
  - imagenet
  - _self_

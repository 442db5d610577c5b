defaults:
  - efficientnet_b4
  - _self_

name: resnet18.a1_in1k

defaults:
  - efficientnet_b4
  - _self_

name: resnet50.a1_in1k

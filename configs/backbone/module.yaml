# Your own nn.Module, which gives one vector for each image. It takes a _target_ and its arguments.
_target_: ksse.data.Backbone
_recursive_: false
module:
  _target_: ???
transform: null # a _target_ that gives the network's input from a PIL image, in place of the keys below
weights_path: null # weights to load into it
weights_key: null
size: null # null is 224, or a timm model's own
crop: auto
mean: null # null is ImageNet's, or a timm model's own
std: null
bit_depth: null # the bits that 16-bit images use, such as 12; null asks the images
black_level: null # their value for black; null asks the images, or is 0 if bit_depth is set
precision: auto # float32

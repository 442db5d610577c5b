# The paper's backbone. Any timm model can be named here.
_target_: ksse.data.Backbone
name: efficientnet_b4.ra2_in1k
weights_path: null # a local weights file, in place of the download
weights_key: null # which backbone to take from a checkpoint that holds several
pretrained: true # false gives seeded random weights
size: null # pixels a side; null is the size the weights were trained at
crop: auto # the weights' own; null resizes the whole image; 0.875 takes that share of the shorter side
bit_depth: null # the bits that 16-bit images use, such as 12; null asks the images
black_level: null # their value for black; null asks the images, or is 0 if bit_depth is set
precision: auto # float32, bfloat16, float16; auto is the fastest that the hardware has

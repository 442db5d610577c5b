# A backbone written by `ksse pretrain`. The file carries its architecture and preprocessing.
_target_: ksse.data.saved_backbone
weights_path: ???
precision: auto
bit_depth: null # the bits that 16-bit images use, such as 12; null asks the images
black_level: null # their value for black; null asks the images, or is 0 if bit_depth is set

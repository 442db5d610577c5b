# The paper's backbone. Any timm model can be named here.
_target_: ksse.data.Backbone
name: efficientnet_b4.ra2_in1k
weights_path: null # a local weights file, in place of the download
pretrained: true # false gives seeded random weights
size: null # pixels a side; null is the size the weights were trained at
crop: auto # the weights' own; null resizes the whole image; 0.875 takes that share of the shorter side
precision: auto # float32, bfloat16, float16; auto is bfloat16 where the hardware has it

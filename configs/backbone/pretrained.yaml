# A backbone written by `ksse pretrain`. The file carries its architecture and preprocessing.
_target_: ksse.data.saved_backbone
weights_path: ???
precision: auto

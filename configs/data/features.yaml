# Ready features: an .npz, .pt or .safetensors file, or a folder of .npy files.
_target_: ksse.data.FeatureFile
path: ???
labels_path: null # the labels, when path is a single .npy file

# Ready features: an .npz, .pt or .safetensors file, or a folder of .npy files.
_target_: ksse.data.FeatureFile
path: ???

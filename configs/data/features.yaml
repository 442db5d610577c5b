# Ready features: an .npz, .pt or .safetensors file, or a folder of .npy files.
_target_: ksse.data.FeatureFile
path: ???
labels_path: null # the labels, when path is a single .npy file
unlabelled_marks: null # the labels that mean "no label"; null is the usual ones, such as -1 and NA
similar_labels: null # merge or separate, where train has labels such as Cat and cat
train_per_class: null # take only the first so many of each class, for a first try
test_per_class: null

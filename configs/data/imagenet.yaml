# train/ holds class folders. val/ is the test split: class folders, or flat with a label file.
_target_: ksse.data.ImageNet
path: ???
labels_path: null # the labels of a flat val/; by default looked for in path
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them

# train/ holds class folders. val/ is the test split: class folders, or flat with a label file.
_target_: ksse.data.ImageNet
path: ???
labels_path: null # the labels of a flat val/; by default looked for in path
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them
train_folder: null # each split's folder, from path; by default found by name and content
val_folder: null
test_folder: null
classes_path: null # the classes, one per line, in the order that a split numbers them
train_per_class: null # take only the first so many of each class, for a first try
test_per_class: null

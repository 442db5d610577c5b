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
class_depth: null # how many levels of folders name a class, or all; by default 1
classes_path: null # the classes, one per line, in the order that a split numbers them
unlabelled_marks: null # the labels that mean "no label"; null is the usual ones, such as -1 and NA
similar_labels: null # merge or separate, where train has labels such as Cat and cat
train_per_class: null # take only the first so many of each class, for a first try
test_per_class: null

# A CSV file of image paths and labels, and optionally splits.
_target_: ksse.data.Table
path: ???
images_path: null # where the listed paths start; by default the file's own folder
file_column: null # columns are found by their usual names unless named here
label_column: null
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them
split_column: null # found by its heading or its values; false takes every row for train
split_values: null # what its values stand for, such as {0: train, 1: val, 2: test}
class_depth: null # how many levels of folders name a class in selection_path
classes_path: null # the classes, one per line, in the order that selection_path numbers them
unlabelled_marks: null # the labels that mean "no label"; null is the usual ones, such as -1 and NA
similar_labels: null # merge or separate, where train has labels such as Cat and cat
train_per_class: null # take only the first so many of each class, for a first try
test_per_class: null

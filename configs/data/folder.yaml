# Class folders, either directly in path or under its train, val and test.
_target_: ksse.data.Folder
path: ???
labels_path: null # the labels of a val folder that is flat; by default looked for in path
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them

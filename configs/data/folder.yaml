# Class folders, either directly in path or under its train, val and test.
_target_: ksse.data.Folder
path: ???
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them

# A CSV file of image paths and labels, and optionally splits.
_target_: ksse.data.Table
path: ???
images_path: null # where the listed paths start; by default the file's own folder
file_column: null # columns are found by their usual names unless named here
label_column: null
selection_path: null # class folders to validate on, in place of a cut from train
unlabelled_path: null # a folder of extra images without labels
skip_corrupt: false # true leaves unreadable images out, and counts them

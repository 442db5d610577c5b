# Your own torch Datasets of (image, label) pairs. Each split takes a _target_ and its arguments.
_target_: ksse.data.TorchDataset
train:
  _target_: ???
val: null
test: null
unlabelled: null
class_names: null # of the labels 0, 1, ...; by default the Dataset's `classes`
skip_corrupt: false
unlabelled_marks: null # the labels that mean "no label"; null is the usual ones, such as -1 and NA
similar_labels: null # merge or separate, where train has labels such as Cat and cat
train_per_class: null # take only the first so many of each class, for a first try
test_per_class: null

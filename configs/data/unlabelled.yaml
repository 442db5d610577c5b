# A folder of images without labels, for `ksse pretrain`.
_target_: ksse.data.UnlabelledFolder
path: ???
skip_corrupt: false
train_per_class: null # take only the first so many images

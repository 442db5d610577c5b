# A folder of images without labels, for `ksse pretrain`.
_target_: ksse.data.views.unlabelled.UnlabelledFolder
path: ???
skip_corrupt: false

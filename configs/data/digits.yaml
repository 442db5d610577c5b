# Handwritten digits that ship with scikit-learn: nothing to download.
_target_: ksse.data.Digits
train_per_class: 40
test_per_class: 20

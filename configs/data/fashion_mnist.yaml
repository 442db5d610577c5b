# Fashion-MNIST, downloaded by torchvision unless it is already at hand.
_target_: ksse.data.FashionMNIST
path: null # where the data set is, or is to be saved; by default ksse's cache
train_per_class: null # null takes every image
test_per_class: null

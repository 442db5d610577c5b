"""Image sources, splits and the feature store."""

from ksse.data.backbone import Backbone, saved_backbone
from ksse.data.cache import default_cache_dir
from ksse.data.compute import Compute
from ksse.data.feature_files import FeatureFile
from ksse.data.folders import Folder, ImageNet
from ksse.data.load import load_features
from ksse.data.public import CIFAR10, CIFAR100, Digits, FashionMNIST
from ksse.data.sets import FeatureSets, Split
from ksse.data.table import Table
from ksse.data.views.unlabelled import UnlabelledFolder

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "Backbone",
    "Compute",
    "Digits",
    "FashionMNIST",
    "FeatureFile",
    "FeatureSets",
    "Folder",
    "ImageNet",
    "Split",
    "Table",
    "UnlabelledFolder",
    "default_cache_dir",
    "load_features",
    "saved_backbone",
]

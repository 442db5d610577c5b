"""Images, their sources and splits, and the backbone's description."""

from ksse.data.backbone import Backbone, saved_backbone
from ksse.data.cache import default_cache_dir
from ksse.data.compute import Compute
from ksse.data.sources.datasets import TorchDataset
from ksse.data.sources.feature_files import FeatureFile
from ksse.data.sources.folders import Folder, ImageNet
from ksse.data.sources.listing import list_images
from ksse.data.sources.public import CIFAR10, CIFAR100, Digits, FashionMNIST
from ksse.data.sources.table import Table
from ksse.data.sources.unlabelled import UnlabelledFolder

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "Backbone",
    "Compute",
    "Digits",
    "FashionMNIST",
    "FeatureFile",
    "Folder",
    "ImageNet",
    "Table",
    "TorchDataset",
    "UnlabelledFolder",
    "default_cache_dir",
    "list_images",
    "saved_backbone",
]

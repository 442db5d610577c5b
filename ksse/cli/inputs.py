"""A config's `data` and `backbone`, which may name ksse's classes or the user's own."""

from typing import Any

from torch import nn

from ksse.cli.compose import build
from ksse.data import Backbone, TorchDataset
from ksse.data.backbone import as_backbone
from ksse.data.sources.base import Source


def build_source(node: Any) -> Source:
    """A bare `Dataset` is the training split."""
    source = build(node)
    return source if hasattr(source, "read") else TorchDataset(source)


def build_backbone(node: Any) -> Backbone:
    """The user's module and transform stay configs, so that a saved model can build them again."""
    if node.get("_target_") == "ksse.data.Backbone":
        node = node | {"_recursive_": False}
    backbone = build(node)
    return Backbone(module=node) if isinstance(backbone, nn.Module) else as_backbone(backbone)

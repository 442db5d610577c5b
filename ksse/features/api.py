"""From images to features in one call, by the route that the commands take."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ksse.data.backbone import Backbone, as_backbone
from ksse.data.cache import resolve_cache_dir
from ksse.data.compute import Compute
from ksse.features.queries import image_features


def extract_features(
    images: Any,
    backbone: str | nn.Module | Backbone = Backbone.name,
    transform: Callable[[Any], Any] | None = None,
    *,
    device: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    cache_dir: str | Path | None = None,
) -> np.ndarray:
    """(N, D) float32 features, in the order of `images`.

    `images` is a folder, paths, PIL images, an array, or a `Dataset` of images or of (image, label)
    pairs. A folder is read in the order of `ksse.data.list_images`. `backbone` is a timm name, a
    `ksse.data.Backbone` or your own module. `transform` takes an RGB PIL image and gives the
    network's input, in place of the weights' own preprocessing.
    """
    described = as_backbone(backbone)
    if transform is not None:
        described = replace(described, transform=transform)
    compute = Compute(device=str(device), batch_size=batch_size, workers=workers)
    return image_features(images, described, resolve_cache_dir(cache_dir), compute).features.numpy()

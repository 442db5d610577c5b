"""Unlabelled inputs for a saved model, as a name and a row of features each."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ksse.data.backbone import Backbone
from ksse.data.compute import Compute
from ksse.data.sources.base import existing_path, printable
from ksse.data.sources.feature_files import query_features
from ksse.data.sources.listing import unlabelled_images
from ksse.errors import InputError
from ksse.features.dataset import report_skipped
from ksse.features.extract import extract

logger = logging.getLogger(__name__)


def from_images(
    path: Path, backbone: Backbone, cache_dir: Path, compute: Compute, skip_corrupt: bool
) -> tuple[list[str], torch.Tensor]:
    """Names begin with `path` as it was given."""
    root = existing_path(path, "IMAGES")
    images = unlabelled_images(root)
    if backbone.precision != compute.fastest_precision():
        # Where the model's reduced precision would be emulated, exact features are also faster.
        backbone = replace(backbone, precision="float32")
    extracted = extract([images], backbone, cache_dir, compute, skip_corrupt)
    if extracted.skipped:
        logger.warning(report_skipped(list(extracted.skipped.values())))
    rows = np.flatnonzero(extracted.positions >= 0)
    if len(rows) == 0:
        raise InputError(f"no image in {path} can be read")
    inner = (images.name(row).removeprefix(str(root)) for row in rows.tolist())
    names = [printable(f"{path}{rest}") for rest in inner]
    return names, extracted.features(rows)


def from_features(path: Path) -> tuple[list[str], torch.Tensor]:
    features = query_features(existing_path(path, "IMAGES"))
    return [f"{printable(str(path))}[{row}]" for row in range(len(features))], features

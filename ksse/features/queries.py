"""Unlabelled inputs, in any form that users have them, as a name and a row of features each."""

import logging
import numbers
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from ksse.data.backbone import Backbone
from ksse.data.compute import Compute
from ksse.data.images import ImageFiles, Images
from ksse.data.in_memory import ImageList, listed_files
from ksse.data.sources.base import existing_path, printable
from ksse.data.sources.feature_files import FEATURE_SUFFIXES, query_features
from ksse.data.sources.listing import Listing
from ksse.errors import InputError
from ksse.features.extract import extract
from ksse.features.store import FeatureOverflowError

logger = logging.getLogger(__name__)


class Queries(NamedTuple):
    names: list[str]
    features: Any  # (N, D)


def ready_features(inputs: Any) -> Queries | None:
    """`inputs` if they are features already: a matrix, or a file that holds one."""
    if _is_path(inputs):
        if Path(inputs).suffix.lower() not in FEATURE_SUFFIXES or Path(inputs).is_dir():
            return None
        features = query_features(existing_path(inputs, "IMAGES"))
        name = printable(os.fspath(inputs))
        return Queries([f"{name}[{row}]" for row in range(len(features))], features)
    is_rows = isinstance(inputs, list) and inputs and _is_numbers(inputs[0])
    if is_rows or getattr(inputs, "ndim", None) == 2:
        return Queries([f"row {row}" for row in range(len(inputs))], inputs)
    return None


def image_features(
    inputs: Any, backbone: Backbone, cache_dir: Path, compute: Compute, skip_corrupt: bool = False
) -> Queries:
    """The features of every image that can be read. A folder's names begin with it as given."""
    images = as_images(inputs)
    extracted = extract([images], backbone, cache_dir, compute, skip_corrupt)
    for note in extracted.notes:
        logger.warning("%s", note)
    rows = np.flatnonzero(extracted.positions >= 0)
    if len(rows) == 0:
        raise InputError("no image can be read")
    names = [images.name(row) for row in rows.tolist()]
    if _is_path(inputs):
        root, given = str(existing_path(inputs, "IMAGES")), Path(inputs)
        names = [printable(f"{given}{name.removeprefix(root)}") for name in names]
    return Queries(names, extracted.features(rows))


def model_features(
    inputs: Any, backbone: Backbone, cache_dir: Path, compute: Compute, skip_corrupt: bool
) -> Queries:
    """In the precision that a model was trained on, or else in float32."""
    images = inputs if _is_path(inputs) else as_images(inputs)
    # Where that precision would be emulated, exact features are also faster.
    if backbone.precision in {compute.fastest_precision(), compute.wide_precision()} - {"float32"}:
        with suppress(FeatureOverflowError):
            return image_features(images, backbone, cache_dir, compute, skip_corrupt)
    exact = replace(backbone, precision="float32")
    return image_features(images, exact, cache_dir, compute, skip_corrupt)


def as_images(inputs: Any) -> Images:
    if isinstance(inputs, Images):
        return inputs
    if _is_path(inputs):
        path, listing, notes = existing_path(inputs, "IMAGES"), Listing(), list[str]()
        found = listing.take_all(path)
        for line in listing.account([path], notes):
            logger.info("%s", printable(line))
        for note in notes:
            logger.warning("%s", printable(note))
        return found
    items = _sequence(inputs)
    if len(items) == 0:
        raise InputError("there are no images")
    paths = listed_files(items)
    if isinstance(items, list | tuple) and all(map(_is_path, items)):
        paths = [os.path.abspath(os.path.expanduser(path)) for path in items]  # noqa: PTH100, PTH111
    if paths is not None:
        return ImageFiles(paths, f"files in {os.path.commonpath([min(paths), max(paths)])}")
    return ImageList(items, type(items).__name__)


def _sequence(inputs: Any) -> Any:
    """Something with a length, whose items are found by position."""
    if isinstance(inputs, Image.Image):
        return [inputs]
    if isinstance(inputs, np.ndarray | torch.Tensor):
        return _stacked(inputs)
    if isinstance(inputs, DataLoader):
        raise InputError("give a DataLoader's `dataset`: ksse makes its own batches, in its order")
    if hasattr(inputs, "iloc") and inputs.ndim == 1:  # pandas would index by label
        return inputs.tolist()
    if isinstance(inputs, Mapping | set | bytes) or hasattr(inputs, "iloc"):
        raise InputError(f"images must come in a sequence, not in a {type(inputs).__name__}")
    if (
        hasattr(inputs, "__len__")
        and hasattr(inputs, "__getitem__")
        and not isinstance(inputs, IterableDataset)
    ):
        return inputs
    if isinstance(inputs, Iterable):
        return list(inputs)
    raise InputError(
        "images must be a folder, paths, PIL images, an array or a Dataset, "
        f"not a {type(inputs).__name__}"
    )


def _stacked(array: Any) -> Any:
    shape = tuple(array.shape)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUT" and array.ndim == 1:
        return array.tolist()
    if len(shape) == 3 and shape[2] in (3, 4):
        return [array]
    if len(shape) == 3 and shape[0] == 3 and isinstance(array, torch.Tensor):
        raise InputError(
            f"a tensor of shape {shape} could be one image or three; "
            "give one as tensor[None], or grey ones as tensor[:, None]"
        )
    if len(shape) not in (3, 4):
        raise InputError(
            f"an array of images must be (N, H, W), (N, H, W, 3) or (N, 3, H, W), not {shape}"
        )
    return array


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_numbers(row: Any) -> bool:
    if isinstance(row, np.ndarray | torch.Tensor):
        return row.ndim == 1
    return isinstance(row, list | tuple) and all(isinstance(value, numbers.Real) for value in row)

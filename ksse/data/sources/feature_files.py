"""Features that were computed elsewhere, read without running any code from the file."""

import math
import os
import pickle
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ksse.arrays import as_features
from ksse.data.sources.base import Samples, SourceData, class_name, existing_path
from ksse.data.sources.labelled import LabelledSource
from ksse.data.sources.labels import NAN_LABEL, as_whole_number
from ksse.data.sources.spellings import SPLIT_NAMES
from ksse.errors import InputError
from ksse.memory import require_memory

FEATURE_SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors")

_KINDS = {"features": "features", "x": "features", "labels": "labels", "y": "labels"}
_PARTS = {**SPLIT_NAMES, "": "train", "unlabelled": "unlabelled", "unlabeled": "unlabelled"}
_READ_ERRORS = (
    *(OSError, ValueError, EOFError, RuntimeError, KeyError, IndexError),
    *(BadZipFile, zlib.error, SafetensorError, pickle.UnpicklingError),
)


@dataclass(frozen=True)
class FeatureFile(LabelledSource):
    """Arrays named train_features, train_labels and so on, in one file or as .npy files."""

    path: str | Path
    labels_path: str | Path | None = None  # when `path` is a single .npy file

    def read(self, cache_dir: Path) -> SourceData:
        path = existing_path(self.path, "data.path")
        arrays = self._arrays(path)
        if "train_features" not in arrays:
            raise InputError(f"{path} has no array called train_features")
        features = {
            part: _features(arrays[key], f"{key} in {path}")
            for part in dict.fromkeys(_PARTS.values())
            if (key := f"{part}_features") in arrays
        }
        if len({x.shape[1] for x in features.values()}) > 1:
            counts = ", ".join(f"{x.shape[1]} in {part}" for part, x in features.items())
            raise InputError(f"the features in {path} differ in their channels: {counts}")
        splits = {
            part: Samples(
                x, np.zeros(len(x)) if part == "unlabelled" else _labels(arrays, part, len(x), path)
            )
            for part, x in features.items()
        }
        names = None
        if "class_names" in arrays and splits["train"].labels.dtype.kind != "U":
            names = _class_names(arrays["class_names"], path)
        return self.assemble(splits, [], class_names=names)

    def _arrays(self, path: Path) -> dict[str, Any]:
        if path.suffix.lower() == ".npy":
            if self.labels_path is None:
                raise InputError(
                    f"{path} holds one array: give its labels as data.labels_path, or give a "
                    "folder with train_features.npy, train_labels.npy and so on"
                )
            labels = existing_path(self.labels_path, "data.labels_path")
            return {"train_features": read_arrays(path), "train_labels": read_arrays(labels)}
        if path.is_dir():
            stored = {f.stem: read_arrays(f) for f in path.glob("*.npy") if _usual_key(f.stem)}
        elif not isinstance(stored := read_arrays(path), dict):
            raise InputError(f"{path} must hold a dict with train_features, train_labels and so on")
        return _by_usual_key(stored, path)


def query_features(path: Path) -> torch.Tensor:
    """A file's only features, or else its unlabelled ones, or else those of its test split."""
    stored = read_arrays(path)
    if isinstance(stored, dict):
        arrays = _by_usual_key(stored, path)
        keys = [f"{part}_features" for part in ("unlabelled", "test", "val", "train")]
        if not (found := [key for key in keys if key in arrays]):
            raise InputError(f"{path} has no array called features or test_features")
        stored = arrays[found[0]]
    one_query = getattr(stored, "ndim", None) == 1
    return _features(stored[None] if one_query else stored, f"the features in {path}")


def _features(values: Any, name: str) -> torch.Tensor:
    if not isinstance(values, np.ndarray | torch.Tensor):
        raise InputError(f"{name} must be one array, not a {type(values).__name__}")
    # A run gathers its own copy of the rows, in single precision or more.
    require_memory(math.prod(values.shape) * max(4, values.itemsize), name)
    return as_features(values, name)


def _by_usual_key(stored: dict[Any, Any], path: Path) -> dict[str, Any]:
    arrays = {}
    for name, values in stored.items():
        if key := _usual_key(str(name)):
            if key in arrays:
                raise InputError(f"{path} has two arrays that could be {key}")
            arrays[key] = values
    return arrays


def _usual_key(name: str) -> str | None:
    """X_train, train_x and train_features are one thing. Other arrays are of no use here."""
    if name == "class_names":
        return name
    words = re.split("[_-]", name.lower(), maxsplit=1)
    for part, kind in [["", *words]] if len(words) == 1 else [words, words[::-1]]:
        if part in _PARTS and kind in _KINDS:
            return f"{_PARTS[part]}_{_KINDS[kind]}"
    return None


def read_arrays(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in FEATURE_SUFFIXES:
        raise InputError(f"{path} is not an .npz, .npy, .pt or .safetensors file")
    try:
        require_memory(_unpacked_size(path), f"the arrays in {path}")
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return {name: archive[name] for name in archive if _usual_key(name)}
        if suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (InputError, PermissionError):
        raise
    except MemoryError:
        raise InputError(f"the arrays in {path} do not fit in memory") from None
    except _READ_ERRORS as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects, which ksse never loads; save only "
            "tensors in a .pt file, and text labels as labels.astype(str) in NumPy's formats"
        ) from error


def _unpacked_size(path: Path) -> int:
    if path.suffix.lower() in (".npy", ".safetensors") or not is_zipfile(path):
        return path.stat().st_size
    with ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    unread = [name for name in sizes if name.endswith(".npy") and not _usual_key(name[:-4])]
    return sum(sizes.values()) - sum(sizes[name] for name in unread)


def _labels(arrays: dict[str, Any], split: str, count: int, path: Path) -> np.ndarray:
    name = f"{split}_labels in {path}"
    if (values := arrays.get(f"{split}_labels")) is None:
        raise InputError(f"{path} has {split}_features but no {split}_labels")
    is_tensor = isinstance(values, torch.Tensor)
    if (shape := tuple(values.shape if is_tensor else np.shape(values))) not in [
        (count,),
        (count, 1),
    ]:
        raise InputError(f"{name} has shape {shape}, but there are {count} rows to label")
    labels = np.asarray(values.tolist() if is_tensor else values).reshape(count)
    if labels.dtype == object and all(isinstance(label, str | int | None) for label in labels):
        labels = np.array(["" if label is None else str(label) for label in labels])
    if labels.dtype.kind in "SU":
        distinct, inverse = np.unique(labels, return_inverse=True)
        return np.array([as_whole_number(text.strip()) for text in _texts(distinct)])[inverse]
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), NAN_LABEL, labels.astype(np.float64))
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels % 1).any():
        raise InputError(f"{name} must be whole numbers or text")
    return labels.astype(np.int64)


def _texts(values: np.ndarray) -> list[str]:
    return [class_name(os.fsdecode(text)) for text in values.tolist()]


def _class_names(values: Any, path: Path) -> list[str]:
    names = np.asarray(values)
    if names.dtype.kind not in "SU" or names.ndim != 1:
        raise InputError(f"class_names in {path} must hold one text for each label, counted from 0")
    return _texts(names)

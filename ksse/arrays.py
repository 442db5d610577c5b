"""Users' arrays and numbers, checked once on the way in."""

import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ksse.errors import InputError

_VALUES_PER_CHUNK = 1 << 19  # small enough that a chunk's float64 copy stays in cache
_VALUES_PER_GPU_CHUNK = 1 << 24  # large enough to hide the cost of a launch


def as_tensor(values: Any, name: str) -> torch.Tensor:
    """A real tensor that shares memory with `values` where it can: never write to it."""
    if isinstance(values, torch.Tensor):
        if values.is_complex() or values.layout != torch.strided:
            raise InputError(f"{name} must be a dense tensor of real numbers")
        return values.detach()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    if min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_features(values: Any, name: str = "features") -> torch.Tensor:
    """A finite, floating-point (samples, channels) tensor, on the device it came from."""
    features = as_tensor(values, name)
    if features.ndim != 2 or features.numel() == 0:
        raise InputError(
            f"{name} must have shape (samples, channels), with at least one of each; "
            f"got {tuple(features.shape)}"
        )
    if not features.is_floating_point():
        features = features.double()
    # The extremes are finite only if every value is, and finding them needs no mask in memory.
    if not (features.amin().isfinite() and features.amax().isfinite()):
        row, column = (~features.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"{name} contain NaN or infinite values, the first at row {row}, column {column}"
        )
    return features


def whole_number(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def positive_number(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def ranks_in_class(labels: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Each row's position within its class, from 0, in the order of `keys` or else of the rows."""
    order = np.lexsort((labels,) if keys is None else (keys, labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def row_chunks(
    features: torch.Tensor, rows: np.ndarray | None = None, device: torch.device | None = None
) -> Iterator[torch.Tensor]:
    """`features[rows]`, or all of `features`, in pieces that suit `device`, or else their own."""
    on_gpu = (device or features.device).type == "cuda"
    step = max(1, (_VALUES_PER_GPU_CHUNK if on_gpu else _VALUES_PER_CHUNK) // features.shape[1])
    if rows is None:
        yield from features.split(step)
    else:
        for start in range(0, len(rows), step):
            yield features[torch.from_numpy(rows[start : start + step])]

"""Dense matrices of rows: where they are kept, and their products."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ksse.arrays import usable_gpus
from ksse.errors import InputError
from ksse.solver.backends import FLOAT32_TOLERANCE, resolve_backend

HOST_MEMORY_LIMIT = 2 << 30  # bytes; a larger matrix is kept in a temporary file
_VALUES_PER_CHUNK = 1 << 19  # small enough that a chunk's float64 copy stays in cache


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be 'auto', 'cpu' or 'cuda[:N]', not {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= usable_gpus():
        raise InputError(f"device {name!r} is not available; use 'auto' or 'cpu'")
    return device


def choose_backend(backend: str, device: str, tol: float = 1e-4) -> str:
    """With device="cpu", "auto" leaves the GPU alone."""
    on_cpu = backend == "auto" and choose_device(device).type == "cpu"
    if on_cpu and resolve_backend("auto") == "cuda":
        return "torch" if tol < FLOAT32_TOLERANCE else "numba"
    return backend


@contextmanager
def full_precision() -> Iterator[None]:
    """Decorates `fit` and `predict_proba`, which a caller's autocast must not reach."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def row_chunks(features: torch.Tensor, rows: np.ndarray | None = None) -> Iterator[torch.Tensor]:
    """`features[rows]`, or all of `features`, a few rows at a time."""
    step = max(1, _VALUES_PER_CHUNK // features.shape[1])
    if rows is None:
        yield from features.split(step)
    else:
        for start in range(0, len(rows), step):
            yield features[torch.from_numpy(rows[start : start + step])]


def gather(
    chunks: Iterable[torch.Tensor], shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    """Stack chunks as float32: on `device` if they fit, else in memory, else in a mapped file."""
    if _fits_gpu(shape, device):
        return _fill(torch.empty(shape, dtype=torch.float32, device=device), chunks)
    if 4 * math.prod(shape) <= HOST_MEMORY_LIMIT:
        return _fill(_host_matrix(shape), chunks)
    # Written before it is mapped, so that a full disk is an OSError and not a SIGBUS.
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk.to("cpu", torch.float32).contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype=np.float32, mode="r+", shape=shape))


def gather_columns(
    chunks: Iterable[torch.Tensor], shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    """Stack chunks of rows as float32, stored a column after another."""
    if _fits_gpu(shape, device):
        return _fill(torch.empty(shape[::-1], dtype=torch.float32, device=device).T, chunks)
    return _fill(_host_matrix(shape[::-1]).T, chunks)


def inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right.T`. On AMD processors oneDNN computes it twice as fast as torch's default."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # The public route, through `to_mkldnn`, would copy a transposed operand on every call.
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def _fits_gpu(shape: tuple[int, int], device: torch.device) -> bool:
    return device.type == "cuda" and 4 * math.prod(shape) <= torch.cuda.mem_get_info(device)[0] // 2


def _host_matrix(shape: tuple[int, int]) -> torch.Tensor:
    # NumPy asks for huge pages, which makes the first write several times cheaper.
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def _fill(matrix: torch.Tensor, chunks: Iterable[torch.Tensor]) -> torch.Tensor:
    start = 0
    for chunk in chunks:
        matrix[start : start + len(chunk)] = chunk
        start += len(chunk)
    return matrix

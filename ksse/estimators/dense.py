"""Dense matrices of rows: where they are kept."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch

from ksse.devices import choose_device, free_gpu_memory, working_on
from ksse.solver.backends import FLOAT32_TOLERANCE, resolve_backend

HOST_MEMORY_LIMIT = 2 << 30  # bytes; a larger matrix is kept in a temporary file

_Method = TypeVar("_Method", bound=Callable[..., Any])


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


def on_its_device(method: _Method) -> _Method:
    """Runs an estimator's method in full precision, with its `device` as the current GPU."""

    @wraps(method)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
        with full_precision(), working_on(choose_device(self.device)):
            return method(self, *arguments, **options)

    return cast(_Method, wrapped)


def resident(features: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`features` on `device`, if they leave room there for the work on them."""
    return features.to(device) if fits_gpu(2 * features.nbytes, device) else features


def gather(
    chunks: Iterable[torch.Tensor], shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """Stack chunks as float32: on `device` if they fit, else in memory, else in a mapped file."""
    if fits_gpu(4 * math.prod(shape), device):
        return fill(torch.empty(shape, dtype=torch.float32, device=device), chunks)
    if 4 * math.prod(shape) <= HOST_MEMORY_LIMIT:
        return fill(host_matrix(shape), chunks)
    # Written before it is mapped, so that a full disk is an OSError and not a SIGBUS.
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk.to("cpu", torch.float32).contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype=np.float32, mode="r+", shape=shape))


def gather_columns(
    chunks: Iterable[torch.Tensor], shape: tuple[int, int], device: torch.device
) -> torch.Tensor:
    """Stack chunks of the nodes' values as float32, stored a column after another."""
    if nodes_fit_gpu(shape, device):
        return fill(torch.empty(shape[::-1], dtype=torch.float32, device=device).T, chunks)
    return fill(host_matrix(shape[::-1]).T, chunks)


def fits_gpu(size: int, device: torch.device) -> bool:
    """Whether `size` bytes take at most half of the free memory, torch's cached blocks included."""
    return device.type == "cuda" and size <= free_gpu_memory(device) // 2


def nodes_fit_gpu(shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether there is room for the nodes' values, their solve, and the same again for a block."""
    return fits_gpu(4 * 4 * math.prod(shape), device)


def host_matrix(shape: tuple[int, ...]) -> torch.Tensor:
    # NumPy asks for huge pages, which makes the first write several times cheaper.
    return torch.from_numpy(np.empty(shape, dtype=np.float32))


def fill(matrix: torch.Tensor, chunks: Iterable[torch.Tensor]) -> torch.Tensor:
    start = 0
    for chunk in chunks:
        matrix[start : start + len(chunk)] = chunk
        start += len(chunk)
    return matrix

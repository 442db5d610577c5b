"""Feature matrices and timing for the solver's benchmarks."""

import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


def make_features(
    size: int, channels: int, source: Path | None = None, relu: bool = False, seed: int = 0
) -> np.ndarray:
    """(size, channels) float32 columns of unit spread.

    With `source`, each column is drawn from the distribution of one of that file's channels. The
    solver sees one column at a time on a graph that ignores the data, so nothing else matters to
    it. Otherwise columns imitate pooled SiLU outputs, or with `relu` are about 40 to 90% zeros.
    """
    rng = np.random.default_rng(seed)
    real = None if source is None else np.sort(np.load(source)["train_features"].T, axis=1)
    columns = np.empty((channels, size), dtype=np.float32)
    for channel, column in enumerate(columns):
        if real is not None:
            known = real[channel % len(real)].astype(np.float32)
            column[:] = np.interp(rng.random(size), np.linspace(0, 1, len(known)), known)
        elif relu:
            column[:] = np.maximum(rng.normal(rng.uniform(-1.3, 0.3), 1, size), 0)
        else:
            before = rng.normal(rng.uniform(-1.5, 0), rng.uniform(0.8, 1.4), size)
            column[:] = before / (1 + np.exp(-before)) + rng.normal(0, 0.05, size)
        column /= column.std()
    return np.ascontiguousarray(columns.T)


def node_values(features: np.ndarray, protocol: str) -> np.ndarray:
    """What a protocol gives the solver: the default one standardises and squashes each channel."""
    if protocol == "paper":
        return features
    return 2 / 3 * np.tanh((features - features.mean(0)) / features.std(0) / 2)


def steady_clock() -> float:
    """CPU time with one thread, because a busy machine disturbs that less; else wall time."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def timed(
    work: Callable[[], Result], repeats: int = 1, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, Result]:
    """The best of `repeats` times in seconds, and the last result."""
    best = np.inf
    for _ in range(repeats):
        result = None  # frees the previous one first
        start = clock()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best = min(best, clock() - start)
    return best, result


def hardware() -> dict[str, object]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {
        "machine": platform.machine(),
        "vector_unit": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": gpu,
        "torch": torch.__version__,
    }

"""Work and memory arranged for the CPU's threads and caches."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_CACHED_VALUES = 1 << 18
_PIECES_PER_THREAD = 16  # items differ in cost, so threads take small pieces as they come free


def cached_pieces(count: int, values_each: int, device: torch.device) -> list[slice]:
    """Slices of range(count) whose temporaries stay in a CPU's cache. A GPU takes all at once."""
    fitting = torch.get_num_threads() * max(1, _CACHED_VALUES // values_each)
    step = fitting if device.type == "cpu" else count
    return [slice(first, first + step) for first in range(0, count, step)]


def empty_rows(count: int, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(count, size, dtype=dtype, device=device)
    # NumPy asks for huge pages, which makes the first write several times cheaper.
    return torch.from_numpy(np.empty((count, size), dtype=f"f{dtype.itemsize}"))


def run_in_pieces(task: Callable[[int, slice], None], count: int, threads: int) -> None:
    """Call `task(thread, piece)`, which releases the GIL, on slices that cover range(count)."""
    threads = min(threads, count)
    if threads <= 1:
        task(0, slice(0, count))
        return
    step = max(1, count // (threads * _PIECES_PER_THREAD))
    firsts = iter(range(0, count, step))

    def work(thread: int) -> None:
        for first in firsts:
            task(thread, slice(first, first + step))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))

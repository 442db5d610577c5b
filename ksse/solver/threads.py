"""Spread a kernel that releases the GIL over as many threads as torch may use."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_PIECES_PER_THREAD = 16  # items differ in cost, so threads take small pieces as they come free


def run_in_pieces(task: Callable[[int, slice], None], count: int, threads: int) -> None:
    """Call `task(thread, piece)` on slices that cover range(count) once."""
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

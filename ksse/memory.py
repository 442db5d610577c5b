"""Stay within memory: refuse what cannot fit before the system kills the process for trying."""

import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ksse.errors import InputError

_PAGE = os.sysconf("SC_PAGE_SIZE")
_PROCESS = Path("/proc/self")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def in_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Pieces large enough to be worth a call, whose features still fit in a cache."""
    return np.array_split(rows, len(rows) // 256 + 1)


def require_memory(size: int, what: str) -> None:
    if size > (room := max(0, _room())):
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, "
            f"but this process has room for {room / 1e9:,.1f} GB"
        )


def shared_memory_room() -> float:
    """The bytes that processes can still pass to each other without a copy."""
    folder = Path("/dev/shm")
    return shutil.disk_usage(folder).free if folder.is_dir() else float("inf")


def _room() -> int:
    """Under the machine's memory, a container's or Slurm job's share of it, and `ulimit -v`."""
    mapped = private = 0
    with suppress(FileNotFoundError):  # Only Linux says.
        mapped, resident, shared = map(int, (_PROCESS / "statm").read_text().split()[:3])
        private = resident - shared
    room = min([_PAGE * os.sysconf("SC_PHYS_PAGES"), *_group_limits()]) - private * _PAGE
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return room if cap == resource.RLIM_INFINITY else min(room, cap - mapped * _PAGE)


def _group_limits() -> Iterator[int]:
    """A limit on any control group above this process binds it too."""
    membership = _PROCESS / "cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # No limit reads as "max".
                    yield int((_CONTROL_GROUPS / controller / level / name).read_text())

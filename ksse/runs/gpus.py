"""Share one machine's GPUs among a sweep's parallel jobs, without starting CUDA in the parent."""

import os
import platform
import subprocess
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

VISIBLE = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.5


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if VISIBLE in os.environ:
        names = [name.strip() for name in os.environ[VISIBLE].split(",")]
        return [name for name in names if name and not name.startswith(("-", "NoDevFiles"))]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except OSError:
        return []
    return [str(n) for n in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


@dataclass(frozen=True)
class GpuPool:
    """The launching process's GPUs. A lock file stands for each place on one."""

    gpus: tuple[str, ...]
    locks: Path
    jobs_per_gpu: int

    def environment(self, device: str) -> dict[str, str]:
        """What a job on `device` may see. It waits for a free GPU, unless it names its own."""
        if not self.gpus:
            return {}
        return {VISIBLE: _claim(self)[0] if device in ("auto", "cuda") else ",".join(self.gpus)}


@cache
def _claim(pool: GpuPool) -> tuple[str, BaseFileLock]:
    """Held until this process ends, because its worker keeps memory on the GPU between jobs."""
    while True:
        for place in range(pool.jobs_per_gpu):
            for number, gpu in enumerate(pool.gpus):
                lock = FileLock(pool.locks / f"{platform.node()}-{number}-{place}")
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    continue
                return gpu, lock
        time.sleep(_POLL_SECONDS)

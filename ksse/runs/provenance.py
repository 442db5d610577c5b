"""What ran, where and when. The environment is left out, because keys live there."""

import os
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import ksse

_LIBRARIES = (
    "torch",
    "numpy",
    "scipy",
    "numba",
    "scikit-learn",
    "timm",
    "torchvision",
    "pillow",
    "lightning",
    "hydra-core",
    "wandb",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
)


def provenance(seed: int | None) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        **_software(),
        "hardware": _hardware(),
    }


@cache
def _software() -> dict[str, Any]:
    checkout = Path(ksse.__file__).resolve().parents[1]
    versions = {"ksse": ksse.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "versions": versions,
        "git": {
            # An installed wheel may lie inside somebody else's repository.
            "ksse": _commit(checkout) if (checkout / ".git").exists() else None,
            "working_directory": _commit(Path.cwd()),
        },
    }


def _commit(directory: Path) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        output = subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    lines = output.splitlines()
    return {
        "commit": lines[0].removeprefix(b"# branch.oid ").decode(),
        "dirty": any(not line.startswith(b"#") for line in lines),
    }


def _hardware() -> dict[str, Any]:
    import torch

    from ksse.devices import usable_gpus

    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "cpu": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "gpus": [torch.cuda.get_device_name(i) for i in range(usable_gpus())],
        "ranks": int(os.environ.get("WORLD_SIZE", "1")),
        "cuda": torch.version.cuda,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()

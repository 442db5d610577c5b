"""Which device does the work."""

import logging
import os
import warnings
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from ksse.errors import InputError

log = logging.getLogger(__name__)


def cuda_works() -> bool:
    """Whether CUDA starts. From here on `torch.cuda.is_available()` gives the same answer.

    Importing Lightning makes torch ask NVML, which also counts GPUs whose driver is too old.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # `gpu_problem` reports it
        return torch.cuda.is_available()


def gpu_problem() -> str | None:
    """Why torch cannot use the GPUs that the machine has, if it cannot."""
    if cuda_works() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return " ".join(str(error).split())
    return "CUDA does not start"


def usable_gpus() -> int:
    if problem := gpu_problem():
        _warn_once(problem)
    return torch.cuda.device_count() if cuda_works() else 0


@cache
def _warn_once(problem: str) -> None:
    log.warning("Running on the CPU, because torch cannot use the GPU: %s", problem)


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU the current one, so that work on host data goes there and not to GPU 0."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def free_gpu_memory(device: torch.device) -> int:
    """In bytes, with the blocks that torch has cached and does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def choose_device(name: str | torch.device) -> torch.device:
    """The CPU, or a GPU with its index. "auto" takes the current GPU if there is one."""
    if name == "auto":
        name = "cuda" if usable_gpus() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'auto', 'cpu' or 'cuda[:N]', not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if problem := gpu_problem():
        raise InputError(f"device {name!r} is not available; use 'auto' or 'cpu'. {problem}")
    if (device.index or 0) >= usable_gpus():
        raise InputError(f"device {name!r} is not available; use 'auto' or 'cpu'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

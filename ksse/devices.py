"""Which device does the work."""

import torch

from ksse.errors import InputError


def usable_gpus() -> int:
    """torch also counts GPUs that it cannot use, as when the driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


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
    if (device.index or 0) >= usable_gpus():
        raise InputError(f"device {name!r} is not available; use 'auto' or 'cpu'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

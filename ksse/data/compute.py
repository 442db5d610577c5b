"""The hardware that extraction runs on, and what suits it."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch

from ksse.arrays import whole_number
from ksse.devices import choose_device, usable_gpus
from ksse.errors import InputError
from ksse.onednn import has_native_bfloat16


@dataclass(frozen=True)
class Compute:
    """What is left as None is fitted to the machine."""

    accelerator: str = "auto"  # cpu or cuda; auto follows `device`
    devices: int = 1  # processes, one per GPU; -1 takes every GPU
    batch_size: int | None = None
    workers: int | None = None  # processes that decode images, for each device
    device: str = "auto"
    trainer: dict[str, Any] = field(default_factory=dict)  # options for Lightning's Trainer

    def __post_init__(self) -> None:
        if self.accelerator not in ("auto", "cpu", "cuda"):
            raise InputError(f"accelerator must be auto, cpu or cuda, not {self.accelerator!r}")
        if self.devices != -1:
            whole_number(self.devices, "devices")
        if self.batch_size is not None:
            whole_number(self.batch_size, "batch_size")
        if self.workers is not None:
            whole_number(self.workers, "workers", minimum=0)

    @property
    def target(self) -> torch.device:
        """Where a single process works."""
        device = choose_device(self.device)
        return (
            device if self.accelerator in ("auto", device.type) else choose_device(self.accelerator)
        )

    @property
    def on_gpu(self) -> bool:
        return self.target.type == "cuda"

    def processes(self) -> int:
        if not self.on_gpu:
            return max(self.devices, 1)
        if ":" in self.device:
            if self.devices > 1:
                raise InputError(f"device={self.device} is one GPU; for several, use device=cuda")
            return 1
        if max(self.devices, 1) > (gpus := usable_gpus()):
            raise InputError(f"devices asks for {abs(self.devices)} GPU(s), but there are {gpus}")
        return gpus if self.devices == -1 else self.devices

    def fastest_precision(self) -> str:
        """On a GPU float16 is as fast as bfloat16, and eight times as precise."""
        return "float16" if self.on_gpu else self.wide_precision()

    def wide_precision(self) -> str:
        """The fastest that has float32's range, and so cannot overflow."""
        if self.on_gpu:
            native = torch.cuda.get_device_capability(self.target)[0] >= 8
        else:
            native = has_native_bfloat16()
        return "bfloat16" if native else "float32"

    def images_per_batch(self, size: int) -> int:
        if self.batch_size is not None:
            return self.batch_size
        if self.on_gpu:
            return max(1, min(512, 128 * 320**2 // size**2))
        # A CPU is fastest while a layer's output stays in cache. Without bfloat16, arithmetic takes
        # longer than memory does, and a larger batch pays.
        pixels_per_thread = 32_768 if has_native_bfloat16() else 131_072
        return max(1, min(32, max(2, torch.get_num_threads()) * pixels_per_thread // size**2))

    def decoders(self, batches: int) -> int:
        if self.workers is not None:
            return self.workers
        affinity = getattr(os, "sched_getaffinity", None)  # Slurm grants a share of the cores.
        cores = (len(affinity(0)) if affinity else os.cpu_count() or 1) // self.processes()
        return max(0, min(16, batches - 1, cores - 1 if self.on_gpu else cores // 8))

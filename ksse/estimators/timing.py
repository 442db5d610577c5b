"""The seconds that each stage of a fit takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Stopwatch:
    device: torch.device
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":  # or its queued work would count in the next stage
            torch.cuda.synchronize(self.device)
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start

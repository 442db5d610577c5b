"""Per-channel centring and scaling, measured a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch

from ksse.arrays import row_chunks

_LARGEST = 1e15  # keeps sums of squares finite in float32, however wild a query is


@dataclass(frozen=True)
class ChannelScale:
    centre: torch.Tensor  # (D,) float64
    factor: torch.Tensor  # (D,) float64: 1 / std, or 0 for a constant channel

    @classmethod
    def of_rows(cls, features: torch.Tensor, rows: np.ndarray | None = None) -> Self:
        """Standardise `features[rows]`. The same rows in the same order give the same bits."""
        return cls.of_chunks(row_chunks(features, rows))

    @classmethod
    def of_chunks(cls, chunks: Iterable[torch.Tensor]) -> Self:
        head = next(chunks := iter(chunks))
        eps = torch.finfo(torch.promote_types(head.dtype, torch.float32)).eps
        # Moments about one of the rows, so that a large offset cancels before it is squared.
        origin = head[0].double()
        count = 0
        first, second = torch.zeros_like(origin), torch.zeros_like(origin)
        reach = torch.full_like(origin, torch.finfo(torch.float64).tiny)
        for chunk in chain([head], chunks):
            shifted = chunk.to(torch.float64, copy=True).contiguous().sub_(origin)
            count += len(chunk)
            first += shifted.sum(0)
            # Squares are in units of the reach so far, so none overflows or vanishes.
            earlier, reach = reach, torch.maximum(reach, shifted.abs_().amax(0))
            second = second * (earlier / reach) ** 2 + shifted.div_(reach).square_().sum(0)
        std = reach * (second / count - (first / count / reach) ** 2).sqrt()
        varies = (reach > 4 * eps * origin.abs()) & (1 / std).isfinite()
        return cls((origin + first / count).cpu(), torch.where(varies, 1 / std, 0).cpu())

    @classmethod
    def identity(cls, channels: int) -> Self:
        zeros = torch.zeros(channels, dtype=torch.float64)
        return cls(zeros, zeros + 1)

    def inverse(self) -> "ChannelScale":
        """Back to the features, up to one factor that keeps their squares finite.

        Constant channels come back as zeros.
        """
        varies = self.factor > 0
        spread = torch.where(varies, 1 / self.factor, 0)
        size = torch.maximum(spread, self.centre.abs() * varies).max().clamp(min=1e-300)
        return ChannelScale(-self.centre * self.factor, spread / size)

    def exact(self, rows: torch.Tensor) -> torch.Tensor:
        """Scaled float64 rows. Equal values give equal bits, whatever dtype holds them."""
        scaled = rows.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        return scaled.sub_(self.centre.to(rows.device)).mul_(self.factor.to(rows.device))

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self.exact(rows).float().clamp_(-_LARGEST, _LARGEST)

    def chunks(
        self, features: torch.Tensor, rows: np.ndarray | None, device: torch.device
    ) -> Iterator[torch.Tensor]:
        """`features[rows]`, or all of `features`, scaled on `device` a few rows at a time."""
        return (self(chunk.to(device)) for chunk in row_chunks(features, rows, device))

    def state(self) -> dict[str, torch.Tensor]:
        return {"centre": self.centre, "factor": self.factor}

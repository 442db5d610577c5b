"""From features to the points that the graph and the discriminant see."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from ksse.estimators.dense import inner_products
from ksse.estimators.scaling import ChannelScale

_LONGEST_ROW = 3.0  # in typical lengths, so that one wild row cannot move the others' axes
_AXIS_ROWS = 16_384
TINY = 1e-12


def tempered_scale(standard: ChannelScale) -> ChannelScale:
    """Halfway to standardised: loud channels are damped, and quiet ones are not blown up."""
    std = torch.where(standard.factor > 0, 1 / standard.factor, 0)
    spread = ((std.square() + std.square().mean()) / 2).sqrt()
    return ChannelScale(standard.centre, torch.where(spread > 0, 1 / spread, 0))


def compressed_rows(
    scale: ChannelScale, features: torch.Tensor, rows: np.ndarray | None, device: torch.device
) -> Iterator[torch.Tensor]:
    """Scaled rows whose heavy tails grow as a square root, a chunk at a time."""
    longest = _LONGEST_ROW * features.shape[1] ** 0.5
    for chunk in scale.chunks(features, rows, device):
        chunk.mul_(chunk.square().add_(1).sqrt_().rsqrt_())
        yield chunk.mul_((longest / chunk.norm(dim=1, keepdim=True)).clamp_(max=1))


def on_sphere(points: torch.Tensor, height: float) -> torch.Tensor:
    """Unit rows, after one more coordinate: `height`."""
    return normalize(pad(points, (0, 1), value=height))


def sphere_height(mean_square_length: float, dimensions: int) -> float:
    """In many dimensions only directions matter. In a few, a height keeps lengths apart too."""
    return max(4 * mean_square_length**0.5 / dimensions, TINY)


@dataclass(frozen=True)
class PrincipalAxes:
    centre: torch.Tensor  # (D,)
    axes: torch.Tensor  # (d, D) orthonormal rows

    @classmethod
    def project(cls, rows: torch.Tensor, count: int) -> tuple[Self, torch.Tensor]:
        """About the `count` leading axes of `rows`, and the rows' coordinates along them.

        One round of subspace iteration, from an even sample of rows. The span need not be exact,
        but the coordinates within it are uncorrelated.
        """
        centre = rows.mean(0)
        sample = _evenly(rows, _AXIS_ROWS) - centre
        if rows.shape[1] <= count:
            span = torch.eye(rows.shape[1], device=rows.device)
        else:
            span = _evenly(sample, count)
            if len(sample) > count:
                span = inner_products(inner_products(span, sample), sample.T)
            span = _orthonormal(span)
        within = torch.cat([inner_products(part - centre, span) for part in rows.split(_AXIS_ROWS)])
        turn = torch.linalg.eigh(inner_products(within.T, within.T).double())[1].T.float()
        return cls(centre, turn @ span), inner_products(within, turn)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return inner_products(rows - self.centre.to(rows), self.axes.to(rows))


def half_whitened(points: torch.Tensor) -> torch.Tensor:
    """Where to look for neighbours before any class is known.

    Raw lengths let a few axes drown the rest; whitened ones count noise as much as signal.
    """
    variance = points.square().mean(0)
    variance += 1e-4 * variance.mean() + TINY
    height = sphere_height(float(variance.sqrt().sum()), points.shape[1])
    return on_sphere(points * variance**-0.25, height)


def _evenly(rows: torch.Tensor, count: int) -> torch.Tensor:
    if len(rows) <= count:
        return rows
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def _orthonormal(rows: torch.Tensor) -> torch.Tensor:
    """Orthonormal rows with the same span. A row that adds nothing to it shrinks to zero."""
    rows = rows.double()
    gram = rows @ rows.T
    gram.diagonal().add_(1e-11 * float(gram.trace()) + TINY)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), rows, upper=False).float()

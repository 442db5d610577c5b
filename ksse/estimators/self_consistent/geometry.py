"""From features to the points that the graph and the discriminant see."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import normalize, pad

from ksse.arrays import row_chunks
from ksse.onednn import inner_products

_LONGEST_ROW = 30.0  # in median lengths, so that one wild row cannot move the others' axes
_ONE_SIDED_SKEW = 0.75  # between a symmetric channel's 0 and a rectified Gaussian's 1.6
_STATISTIC_ROWS = 1_024
_AXIS_ROWS = 16_384
_WHITENING_POWER = 0.28  # 0.5 would whiten fully
TINY = 1e-12


@dataclass(frozen=True)
class RobustScaling:
    """Keeps a few large values, or a few wide channels, from dominating every distance."""

    longest: float
    floor: torch.Tensor | None  # (D,) one-sided channels grow as the root of their height above it
    centre: torch.Tensor  # (D,)
    factor: torch.Tensor  # (D,)

    @classmethod
    def of_rows(cls, rows: torch.Tensor) -> Self:
        sample = evenly(rows, _STATISTIC_ROWS).clone()
        longest = _LONGEST_ROW * typical(sample.norm(dim=1))
        floor = sample.amin(0) if _is_one_sided(_shorten(sample, longest)) else None
        _compress(sample, longest, floor)
        centre = sample.mean(0)
        variance = sample.sub_(centre).square_().mean(0)
        # Halfway to standardised: wide channels are damped, and narrow ones are not magnified.
        return cls(longest, floor, centre, (variance + typical(variance)).rsqrt_())

    def in_place(self, rows: torch.Tensor) -> torch.Tensor:
        floor = None if self.floor is None else self.floor.to(rows)
        centre, factor = self.centre.to(rows), self.factor.to(rows)
        for chunk in row_chunks(rows):
            _compress(chunk, self.longest, floor).sub_(centre).mul_(factor)
        return rows


def typical(sizes: torch.Tensor) -> float:
    """The median of those that are not zero."""
    return float(sizes[sizes > 0].median()) if sizes.any() else 1.0


def _shorten(rows: torch.Tensor, longest: float) -> torch.Tensor:
    return rows.mul_((longest / rows.norm(dim=1, keepdim=True)).clamp_(max=1))


def _compress(rows: torch.Tensor, longest: float, floor: torch.Tensor | None) -> torch.Tensor:
    _shorten(rows, longest)
    return rows if floor is None else rows.sub_(floor).clamp_(min=0).sqrt_()


def _is_one_sided(sample: torch.Tensor) -> bool:
    """Whether channels are skewed like pooled activations. Symmetric ones need no root."""
    centred = sample - sample.mean(0)
    variance = centred.square().mean(0)
    skews = centred.mul_(variance.rsqrt()).pow_(3).mean(0)  # NaN for a constant channel
    return bool(skews.nanmedian() > _ONE_SIDED_SKEW)


def on_sphere(points: torch.Tensor, height: float) -> torch.Tensor:
    """Unit rows, after one more coordinate: `height`."""
    return normalize(pad(points, (0, 1), value=height))


def sphere_height(mean_square_length: float, dimensions: int) -> float:
    """The extra coordinate. It is large in few dimensions, where lengths tell classes apart too."""
    return max(4 * mean_square_length**0.5 / dimensions, TINY)


def principal_axes(rows: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """About the `count` leading axes (d, D) of centred `rows`, and the rows' coordinates (N, d).

    One round of subspace iteration, from an even sample of rows. The span need not be exact, but
    the coordinates within it are uncorrelated.
    """
    if rows.shape[1] <= count:
        span = torch.eye(rows.shape[1], device=rows.device)
    else:
        sample = evenly(rows, _AXIS_ROWS)
        span = evenly(sample, count)
        if len(sample) > count:
            span = inner_products(inner_products(span, sample), sample.T)
        span = _orthonormal(span)
    within = inner_products(rows, span)
    turn = torch.linalg.eigh(inner_products(within.T, within.T).double())[1].T.float()
    return inner_products(turn, span.T), inner_products(within, turn)


def half_whitened(points: torch.Tensor) -> torch.Tensor:
    """The points for the first neighbour search, before any class is known.

    Without whitening a few axes dominate. With full whitening noise counts as much as signal.
    """
    variance = points.square().mean(0)
    variance += 1e-4 * variance.mean() + TINY
    factor = variance**-_WHITENING_POWER
    height = sphere_height(float(variance @ factor.square()), points.shape[1])
    return on_sphere(points * factor, height)


def evenly(rows: torch.Tensor, count: int) -> torch.Tensor:
    if len(rows) <= count:
        return rows
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def _orthonormal(rows: torch.Tensor) -> torch.Tensor:
    """Orthonormal rows with the same span. A row that adds nothing to it shrinks to zero."""
    rows = rows.double()
    gram = rows @ rows.T
    gram.diagonal().add_(1e-11 * float(gram.trace()) + TINY)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), rows, upper=False).float()

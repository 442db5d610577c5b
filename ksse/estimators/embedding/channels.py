"""From features to the values on the graph's nodes, and from eigenvectors back to features.

An eigenvector is nearly a function of its own channel, plus noise from the graph. That function is
monotone, and the noise small, only if the channel's values are dense and have light tails.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import row_chunks
from ksse.estimators.scaling import ChannelScale

SPREAD = 1 / 3  # a channel's standard deviation on the graph
_BOUND = 2 * SPREAD  # values are squashed to within this
_SATURATION = 4.0  # tanh of more than this cannot be inverted in float32
_ROWS_FOR_SPREADS = 10  # with this many rows, a small spread is moved halfway to the typical one
# Channels above this kurtosis are sparse. They are mixed if they are many, and a large share.
_SPARSE_KURTOSIS, _FEWEST_SPARSE, _SPARSE_SHARE = 20, 16, 0.25
_KURTOSIS_ROWS = 4_096
_DEGREE = 5


@dataclass(frozen=True)
class NodeValues:
    """Scales each channel, mixes the sparse ones by a seeded rotation, and squashes the tails."""

    scale: ChannelScale
    bound: float | None = None
    mixed: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    signs: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))

    @classmethod
    def raw(cls, features: torch.Tensor, rows: np.ndarray) -> Self:
        """The features as they are, but for zeros in the channels that are constant."""
        standard = ChannelScale.of_rows(features, rows)
        varies = standard.factor > 0
        return cls(ChannelScale(standard.centre.where(~varies, 0), varies.double()))

    @classmethod
    def conditioned(cls, features: torch.Tensor, rows: np.ndarray, seed: int) -> Self:
        standard = ChannelScale.of_rows(features, rows)
        varies = standard.factor > 0
        if not varies.any():
            return cls(standard, _BOUND)
        # A few rows can show almost no spread by chance, and then every query would be squashed.
        excess = (standard.factor / standard.factor[varies].median()).clamp(min=1)
        factor = standard.factor / excess ** (_ROWS_FOR_SPREADS / (len(rows) + _ROWS_FOR_SPREADS))

        sample = standard.chunks(features, rows[:_KURTOSIS_ROWS], features.device)
        fourth = torch.stack([chunk.square().square_().sum(0) for chunk in sample]).sum(0).cpu()
        mixed = (fourth > _SPARSE_KURTOSIS * len(rows[:_KURTOSIS_ROWS])).nonzero()[:, 0]
        if len(mixed) < max(_FEWEST_SPARSE, _SPARSE_SHARE * int(varies.sum())):
            return cls(ChannelScale(standard.centre, factor * SPREAD), _BOUND)
        # Full standardisation would let the rarest channels give the mixtures heavy tails.
        variance = (standard.factor[mixed].median() / standard.factor[mixed]) ** 2
        share = variance / (variance + variance.mean())
        factor[mixed] = standard.factor[mixed] * (share / share.mean()).sqrt()
        signs = np.random.default_rng([seed, 3]).choice([-1.0, 1.0], len(mixed))
        scale = ChannelScale(standard.centre, factor * SPREAD)
        return cls(scale, _BOUND, mixed, torch.from_numpy(signs))

    def __call__(self, rows: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """Float32 node values. With `noise`, a row becomes a plausible neighbour of itself."""
        if self.bound is None:
            return self.scale(rows)
        values = self.scale.exact(rows).clamp_(-1e15, 1e15)
        if len(self.mixed):
            mixed = self.mixed.to(rows.device)
            values[:, mixed] = _hartley(values[:, mixed] * self.signs.to(rows.device))
        if noise is not None:
            varies = (self.scale.factor > 0).to(rows.device)
            values = 0.7 * values + 0.85 * SPREAD * noise.to(values) * varies
        return values.div_(self.bound).tanh_().mul_(self.bound).float()

    def unsquashed(self, values: torch.Tensor) -> torch.Tensor:
        assert self.bound is not None
        return (values.double() / self.bound).clamp_(-1, 1).atanh_().clamp_(
            -_SATURATION, _SATURATION
        ) * self.bound

    def unmixed(self, values: torch.Tensor) -> torch.Tensor:
        """Undo the rotation, in place. The result is in the units of `scale`."""
        if len(self.mixed):
            mixed = self.mixed.to(values.device)
            rotated = _hartley(values[:, mixed].double()) * self.signs.to(values.device)
            values[:, mixed] = rotated.float()
        return values

    def state(self) -> dict[str, Any]:
        return {**vars(self), "scale": self.scale.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "scale": ChannelScale(**state["scale"])})


@dataclass(frozen=True)
class Readout:
    """For each channel, the polynomial that best gives a node's value from its embedding."""

    middle: torch.Tensor  # (D,), of the range that the polynomial was fitted on
    stretch: torch.Tensor  # (D,), maps that range to [-1, 1]
    coefficients: torch.Tensor  # (degree + 1, D), from the constant up

    @classmethod
    def fit(cls, embedding: torch.Tensor, values: torch.Tensor) -> Self:
        low, high = embedding.amin(0).float(), embedding.amax(0).float()
        middle, stretch = (low + high) / 2, torch.where(high - low > 1e-20, 2 / (high - low), 0)
        sums = torch.zeros(3 * _DEGREE + 2, len(middle), dtype=torch.float64, device=middle.device)
        moments, products = sums.split([2 * _DEGREE + 1, _DEGREE + 1])
        for rows, wanted in zip(row_chunks(embedding), row_chunks(values), strict=True):
            position = ((rows - middle) * stretch).double()
            for totals, term in (moments, torch.ones_like(position)), (products, wanted.clone()):
                for total in totals:
                    total += term.sum(0)
                    term *= position
        sums /= len(embedding)
        hankel = moments.T.unfold(1, _DEGREE + 1, 1).cpu()
        # A channel with two or three values does not determine it, so prefer low degrees.
        ridge = torch.diag(1e-12 * 10.0 ** torch.arange(_DEGREE + 1, dtype=torch.float64))
        coefficients = torch.linalg.solve(hankel + ridge, products.T.cpu())
        return cls(middle.cpu(), stretch.cpu(), coefficients.T.float().contiguous())

    def __call__(self, embedding: torch.Tensor) -> torch.Tensor:
        middle, stretch, coefficients = (part.to(embedding.device) for part in vars(self).values())
        position = (embedding.float() - middle).mul_(stretch).clamp_(-1, 1)
        values = position * coefficients[-1]
        for degree in range(_DEGREE - 1, 0, -1):
            values.add_(coefficients[degree]).mul_(position)
        return values.add_(coefficients[0])


def _hartley(rows: torch.Tensor) -> torch.Tensor:
    """A rotation that is its own inverse, and spreads each channel evenly over all."""
    spectrum = torch.fft.fft(rows, norm="ortho")
    return spectrum.real - spectrum.imag

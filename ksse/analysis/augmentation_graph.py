"""Finite augmentation graphs, and the quantities in HaoChen et al.'s (2021) theorems."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import scipy.linalg
import torch
from torch.nn.functional import normalize, one_hot

from ksse.arrays import as_features, as_tensor, whole_number
from ksse.errors import InputError

MAX_VIEWS = 20_000  # Each dense float64 matrix then takes 3.2 GB.
_ROUNDING = 1e-12  # Eigenvalues this close to 0 or 1 are those numbers.


@dataclass(frozen=True)
class PartitionBounds:
    """lower <= rho_i <= upper, where rho_i is the least, over i-partitions, worst conductance."""

    lower: float  # lambda_i / 2, the easy side of the higher-order Cheeger inequality
    upper: float  # the worst conductance in `parts`
    parts: torch.Tensor  # (views,) the part of each view


@dataclass(frozen=True)
class ProbeBound:
    """Both sides of Theorem B.3, for the least-squares probe on the loss's minimiser."""

    squared_error: float  # E |one_hot(y) - B f(x)|^2
    bound: float  # disagreement / next_eigenvalue + 4 mislabelling
    disagreement: float  # phi: how often the two views of a pair are labelled differently
    mislabelling: float  # Delta: how often a view's label is not its natural example's
    next_eigenvalue: float  # lambda_(k+1) of the Laplacian
    probe: torch.Tensor  # (k, classes)
    vote_error: float  # of the majority over each natural example's views; at most 4 squared_error


class AugmentationGraph:
    """Views, joined by the probability that they are drawn as a positive pair.

    `kernel[n, x]` is the probability that natural example n is augmented into view x, and `prior`
    the distribution of natural examples, uniform by default. All results are float64 on the CPU.
    """

    def __init__(self, kernel: Any, prior: Any = None) -> None:
        self.kernel = _distributions(kernel, "each row of the kernel")
        examples, self.size = self.kernel.shape
        if self.size > MAX_VIEWS:
            raise InputError(f"an augmentation graph holds at most {MAX_VIEWS:,} views")
        prior = torch.full((examples,), 1 / examples) if prior is None else prior
        self.prior = _distributions(as_tensor(prior, "the prior").reshape(1, -1), "the prior")[0]
        if len(self.prior) != examples:
            raise InputError(f"the prior has {len(self.prior)} entries for {examples} examples")
        self.joint = self.prior[:, None] * self.kernel  # (examples, views)
        self.degrees = self.joint.sum(0)  # w_x
        if not self.degrees.all():
            raise InputError(f"view {int(self.degrees.argmin())} is never drawn; leave it out")
        self.weights = self.joint.T @ self.kernel  # w_xx'

    @cached_property
    def normalised_adjacency(self) -> torch.Tensor:
        scale = self.degrees.rsqrt()
        return scale[:, None] * self.weights * scale

    @cached_property
    def spectrum(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Eigenvalues gamma, falling from 1, and eigenvectors in columns. lambda = 1 - gamma."""
        values, vectors = torch.linalg.eigh(self.normalised_adjacency)
        values = values.masked_fill(values < _ROUNDING, 0).masked_fill(values > 1 - _ROUNDING, 1)
        return values.flip(0), vectors.flip(1)

    def conductance(self, parts: Any) -> torch.Tensor:
        """For each part, in sorted order of label, the share of its edge weight that leaves it."""
        members = one_hot(_labels(parts, self.size, "parts").unique(return_inverse=True)[1])
        members = members.double()
        return ((self.weights @ (1 - members)) * members).sum(0) / (self.degrees @ members)

    def sparsest_partition(self, count: int) -> PartitionBounds:
        """Bounds on the sparsest partition into `count` parts, which is NP-hard to find."""
        values, vectors = self.spectrum
        rows = vectors[:, : self._dimension(count, "count", self.size)]
        # Pivoted QR picks one far-apart view for each part, so no part is empty.
        seeds = torch.from_numpy(scipy.linalg.qr(rows.T, mode="r", pivoting=True)[1][:count]).long()
        centres, candidates = rows[seeds], []
        for _ in range(10):
            parts = (rows @ normalize(centres, eps=1e-300).T).argmax(1)
            parts[seeds] = torch.arange(count)
            candidates.append((float(self.conductance(parts).max()), parts))
            centres = one_hot(parts).double().T @ (self.degrees.sqrt()[:, None] * rows)
        upper, parts = min(candidates, key=lambda candidate: candidate[0])
        return PartitionBounds(float(1 - values[count - 1]) / 2, upper, parts)

    def population_loss(self, features: torch.Tensor) -> torch.Tensor:
        """The spectral loss of a (views, k) table, in expectation. It is differentiable."""
        if features.ndim != 2 or len(features) != self.size:
            raise InputError(f"features must have one row for each of the {self.size} views")
        features = features.to(self.weights)
        moment = features.T @ (self.degrees[:, None] * features)
        return moment.square().sum() - 2 * (features * (self.weights @ features)).sum()

    def minimum_loss(self, dimension: int) -> float:
        """The least population loss in `dimension` outputs, by Eckart and Young."""
        kept = self.spectrum[0][: self._dimension(dimension, "dimension", self.size)]
        return -float(kept.square().sum())

    def optimal_features(self, dimension: int) -> torch.Tensor:
        """A (views, dimension) table that reaches `minimum_loss`; so does any rotation of it."""
        values, vectors = self.spectrum
        kept = slice(self._dimension(dimension, "dimension", self.size))
        return vectors[:, kept] * values[kept].sqrt() * self.degrees.rsqrt()[:, None]

    def probe_bound(self, labels: Any, dimension: int, view_labels: Any = None) -> ProbeBound:
        """Theorem B.3 for the natural examples' `labels`, numbered from 0.

        It holds for any `view_labels`; by default each view takes its most probable class.
        """
        labels = _labels(labels, len(self.prior), "labels")
        classes = one_hot(labels).double()
        class_mass = self.joint.T @ classes  # (views, classes)
        if view_labels is None:
            view_labels = class_mass.argmax(1)
        view_labels = _labels(view_labels, self.size, "view_labels")
        values = self.spectrum[0]
        rank = int(values.count_nonzero())
        self._dimension(dimension, "dimension", min(rank, self.size - 1))

        features = self.optimal_features(dimension)
        probe = features.T @ class_mass / values[:dimension, None]  # E[f f^T] = diag(gamma)
        scores = features @ probe
        squared_error = 1 - float((scores * class_mass).sum())
        votes = self.kernel @ one_hot(scores.argmax(1), classes.shape[1]).double()
        disagreement = float(self.weights[view_labels[:, None] != view_labels].sum())
        mislabelling = float(self.joint[labels[:, None] != view_labels].sum())
        gap = float(1 - values[dimension])
        return ProbeBound(
            squared_error=max(squared_error, 0.0),
            bound=disagreement / gap + 4 * mislabelling if gap else float("inf"),
            disagreement=disagreement,
            mislabelling=mislabelling,
            next_eigenvalue=gap,
            probe=probe,
            vote_error=float(self.prior[votes.argmax(1) != labels].sum()),
        )

    @staticmethod
    def _dimension(value: int, name: str, limit: int) -> int:
        if whole_number(value, name) > limit:
            raise InputError(f"{name} can be at most {limit} on this graph, not {value}")
        return value


def _distributions(values: Any, name: str) -> torch.Tensor:
    rows = as_features(values, name).to("cpu", torch.float64)
    totals = rows.sum(1, keepdim=True)
    if rows.min() < 0 or (totals - 1).abs().max() > 1e-4:
        raise InputError(f"{name} must hold probabilities that sum to 1")
    return rows / totals


def _labels(values: Any, count: int, name: str) -> torch.Tensor:
    labels = as_tensor(values, name).cpu()
    if labels.shape != (count,) or labels.is_floating_point() or labels.long().min() < 0:
        raise InputError(f"{name} must be {count} whole numbers, none negative")
    return labels.long()

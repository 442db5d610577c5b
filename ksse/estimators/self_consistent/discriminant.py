"""The loop's head: the cosine to each class's mean, after whitening within classes."""

from dataclasses import dataclass
from typing import Self

import torch

from ksse.estimators.self_consistent.geometry import TINY, on_sphere, sphere_height
from ksse.onednn import inner_products

_LEAST_SHRINKAGE = 0.1
_LARGEST_OWN_SHARE = 0.9  # a class's only member cannot be taken out of it


@dataclass(frozen=True)
class Discriminant:
    centre: torch.Tensor  # (d,) the mean of the class means, which no skew of the queries moves
    whitening: torch.Tensor  # (d, d)
    means: torch.Tensor  # (K, d), centred and whitened
    height: float

    @classmethod
    def fit(cls, points: torch.Tensor, members: torch.Tensor, moments: torch.Tensor) -> Self:
        """`members` (N, K) weighs each row in each class; `moments` is `second_moments`' result."""
        (size, dimensions), classes = points.shape, members.shape[1]
        masses = members.sum(0)
        means = inner_products(members.T, points.T) / masses[:, None]
        within = (moments - inner_products(means.T * masses, means.T)) / masses.sum()
        # One row per class has no spread, so a floor takes its place.
        level = max(float(within.trace()), 1e-4 * float(moments.trace() / masses.sum()), TINY)
        estimated = (1 - _LEAST_SHRINKAGE) * (size - classes) / (size - classes + dimensions)
        within *= estimated
        within.diagonal().add_((1 - estimated) * level / dimensions)
        identity = torch.eye(dimensions, device=points.device)
        whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(within), identity, upper=False
        ).contiguous()
        centre = means.mean(0)
        means = inner_products(means - centre, whitening)
        height = sphere_height(dimensions + float(means.square().sum(1).mean()), dimensions)
        return cls(centre, whitening, means, height)

    def whiten(self, points: torch.Tensor) -> torch.Tensor:
        return inner_products(points - self.centre.to(points), self.whitening.to(points))

    def directions(self, whitened: torch.Tensor) -> torch.Tensor:
        return on_sphere(whitened, self.height)

    def cosines(self, whitened: torch.Tensor, members: torch.Tensor | None = None) -> torch.Tensor:
        """(N, K). Given the `members` it was fitted on, each row is first taken out of the means.

        This self-interaction correction keeps a wrong guess from confirming itself.
        """
        means, lift = self.means.to(whitened), self.height**2
        cross = inner_products(whitened, means).add_(lift)
        row_square = whitened.norm(dim=1, keepdim=True).square_().add_(lift)
        mean_square = means.square().sum(1).add_(lift)
        if members is not None:
            own = (members / members.sum(0)).clamp_(max=_LARGEST_OWN_SHARE)
            corrected = torch.addcmul(cross, own, row_square, value=-1)
            mean_square = torch.addcmul(mean_square, own, cross.add_(corrected), value=-1)
            cross = corrected
        return cross.mul_((row_square * mean_square).clamp_(min=TINY).rsqrt_())


def second_moments(points: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The sum of weight * x x^T. It is computed once, as a row's total weight never changes."""
    return inner_products(points.T * weights, points.T)

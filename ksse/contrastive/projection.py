"""What lies between a backbone and the loss."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from ksse.arrays import positive_number, whole_number
from ksse.errors import InputError


class RadiusProjection(nn.Module):
    """Rescale rows to norm sqrt(mu): all of them (`sphere`), or only the longer ones (`ball`).

    The paper describes the sphere and its authors' code uses the ball. The output is float32 or
    wider, and a zero row stays zero.
    """

    def __init__(self, mu: float = 1.0, onto: str = "sphere") -> None:
        super().__init__()
        if onto not in ("sphere", "ball"):
            raise InputError(f"the projection is onto 'sphere' or 'ball', not {onto!r}")
        self.radius = positive_number(mu, "mu") ** 0.5
        self.onto = onto

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        norms = torch.linalg.vector_norm(z, dim=-1, keepdim=True)
        unchanged = norms <= (self.radius if self.onto == "ball" else 0)
        return z * (self.radius / norms.masked_fill(unchanged, self.radius))


def create_projector(inputs: int, widths: Sequence[int], mu: float, onto: str) -> nn.Sequential:
    """Batch-normalised linear layers with ReLUs between them, then the projection."""
    if not isinstance(widths, Sequence) or not widths:
        raise InputError(f"the projector's widths must be a list of layer sizes, not {widths!r}")
    sizes = [inputs, *(whole_number(width, "a projector width") for width in widths)]
    layers: list[nn.Module] = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU(True)]
    return nn.Sequential(*layers[:-1], RadiusProjection(mu, onto))

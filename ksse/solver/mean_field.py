"""A first guess from each channel's values alone.

On an expander of high degree, y_i is close to f(x_i), where f is the top eigenfunction of the
kernel J(x - x') under the distribution of x, and beta is close to 1 / (branching * eigenvalue).
On a uniform grid that kernel is a convolution.
"""

from typing import NamedTuple

import numpy as np
import torch

from ksse.affinity import Affinity

_GRID = 128
_MODES = 8


class MeanField(NamedTuple):
    """One value a channel, with J standardised over all pairs of nodes."""

    spectrum: np.ndarray  # (C, modes) the kernel's eigenvalues, ascending
    similarity_range: np.ndarray  # (2, C) the least and greatest similarity that can occur
    eigenfunction: torch.Tensor  # (C, grid)
    cell: torch.Tensor  # (C, N) each node's grid point

    def at_nodes(self, out: torch.Tensor) -> None:
        torch.gather(self.eigenfunction, 1, self.cell, out=out)


def mean_field(
    values: torch.Tensor, low: torch.Tensor, high: torch.Tensor, affinity: Affinity
) -> MeanField:
    """`values` is (C, N), and `low` and `high` are its rows' extremes."""
    tiny = torch.finfo(values.dtype).tiny
    spacing = ((high - low) / (_GRID - 1)).clamp_min(tiny)[:, None]
    cell = (values - (low[:, None] - spacing / 2)).div_(spacing).clamp_(0, _GRID - 1).long()
    # Sums of ones are exact, so the order of a GPU's atomic adds cannot change a bit.
    ones = values.new_ones(1).expand_as(values)
    mass = values.new_zeros(len(values), _GRID).scatter_add_(1, cell, ones) / values.shape[1]

    lags = torch.arange(-_GRID, _GRID, device=values.device).roll(_GRID)
    similarity = affinity.similarity(lags * spacing)
    least, greatest = similarity[:, :_GRID].aminmax(dim=1, keepdim=True)
    similarity = (similarity - greatest) / (greatest - least).clamp_min(tiny)
    pairs = torch.fft.irfft(torch.fft.rfft(mass, 2 * _GRID).abs().square())
    centred = similarity - (pairs * similarity).sum(dim=1, keepdim=True)
    std = (pairs * centred.square()).sum(dim=1, keepdim=True).clamp_min(1e-12).sqrt()
    kernel = torch.fft.rfft((centred / std).clamp(-affinity.limit, affinity.limit))

    # Cosines over the running sum of sqrt(mass) resolve both the bulk and the tails.
    root = mass.sqrt()
    position = (root.cumsum(dim=1) - root / 2) / root.sum(dim=1, keepdim=True)
    orders = torch.arange(_MODES, dtype=values.dtype, device=values.device)
    modes = torch.cos(torch.pi * orders[:, None] * position[:, None])
    weighted = modes * mass[:, None]
    applied = torch.fft.irfft(torch.fft.rfft(weighted, 2 * _GRID) * kernel[:, None])[..., :_GRID]

    # In float64, out of reach of a caller's autocast or TF32 setting.
    gram, action = (torch.cat([modes, applied], dim=1).double() @ weighted.double().mT).chunk(2, 1)
    # Ties make the modes dependent; the ridge sends such directions to eigenvalue 0.
    identity = torch.eye(_MODES, dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(gram + 1e-4 * identity).L
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
    spectrum, mixtures = torch.linalg.eigh((whitening @ action @ whitening.mT).nan_to_num(0, 0, 0))
    eigenfunction = ((whitening.mT @ mixtures[:, :, -1:]).to(applied) * applied).sum(dim=1)
    return MeanField(
        spectrum.cpu().numpy(),
        torch.cat([least, greatest], dim=1).T.cpu().double().numpy(),
        eigenfunction.nan_to_num(1, 1, 1).where(eigenfunction.any(dim=1, keepdim=True), 1),
        cell,
    )

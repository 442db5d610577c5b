"""A first guess from each channel's values alone.

On an expander of high degree, y_i is close to f(x_i), where f is the top eigenfunction of the
kernel J(x - x') under the distribution of x, and beta is close to 1 / (branching * eigenvalue).
On a uniform grid that kernel is a convolution.
"""

from typing import NamedTuple

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.solver.threads import cached_pieces

_GRID = 128
_MODES = 8


class MeanField(NamedTuple):
    """One value a channel, with J standardised over all pairs of nodes."""

    spectrum: np.ndarray  # (C, modes) the kernel's eigenvalues, ascending
    similarity_range: np.ndarray  # (2, C) the least and greatest similarity that can occur


def mean_field(
    values: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    affinity: Affinity,
    out: torch.Tensor,
) -> MeanField:
    """Writes f(values) to `out`. Both are (C, N), and `low` and `high` are the rows' extremes."""
    (count, size), device = values.shape, values.device
    spacing = ((high - low) / (_GRID - 1)).clamp_min(torch.finfo(values.dtype).tiny)[:, None]
    origin = low[:, None] - spacing / 2

    def cells(rows: slice) -> torch.Tensor:
        return (values[rows] - origin[rows]).div_(spacing[rows]).clamp_(0, _GRID - 1).long()

    mass, ones = values.new_zeros(count, _GRID), values.new_ones(1).expand_as(values)
    for rows in cached_pieces(count, size, device):
        # Sums of ones are exact, so the order of a GPU's atomic adds cannot change a bit.
        mass[rows].scatter_add_(1, cells(rows), ones[rows])
    parts = [
        _on_grid(mass[rows] / size, spacing[rows], affinity)
        for rows in cached_pieces(count, 2 * _GRID * _MODES, device)
    ]
    spectrum, extremes, eigenfunction = (torch.cat(part) for part in zip(*parts, strict=True))
    for rows in cached_pieces(count, size, device):
        torch.gather(eigenfunction[rows], 1, cells(rows), out=out[rows])
    return MeanField(spectrum.cpu().numpy(), extremes.T.cpu().double().numpy())


def _on_grid(
    mass: torch.Tensor, spacing: torch.Tensor, affinity: Affinity
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The kernel's eigenvalues, the similarity's extremes, and the top eigenfunction."""
    tiny = torch.finfo(mass.dtype).tiny
    lags = torch.arange(-_GRID, _GRID, device=mass.device).roll(_GRID)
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
    orders = torch.arange(_MODES, dtype=mass.dtype, device=mass.device)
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
    eigenfunction = eigenfunction.nan_to_num(1, 1, 1).where(eigenfunction.any(1, keepdim=True), 1)
    return spectrum, torch.cat([least, greatest], dim=1), eigenfunction

"""A first guess from each channel's values alone.

On an expander of high degree, y_i is close to f(x_i), where f is the top eigenfunction of the
kernel J(x - x') under the distribution of x, and beta is close to 1 / (branching * eigenvalue).
On a uniform grid that kernel is a convolution.
"""

from typing import NamedTuple

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.solver.operator import Grid, Operator
from ksse.solver.threads import cached_pieces

# Cells and modes. They leave beta about 0.3% and 0.1% off. The finer one pays on a graph so large
# that its own randomness moves beta less than that.
_COARSE, _FINE = (128, 8), (256, 12)
_FINE_FROM_EDGES = 500_000


class MeanField(NamedTuple):
    """One value a channel, with J standardised over all pairs of nodes."""

    spectrum: np.ndarray  # (C, modes) the kernel's eigenvalues, ascending
    similarity_range: np.ndarray  # (2, C) the least and greatest similarity that can occur


def mean_field(
    operator: Operator,
    values: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
    out: torch.Tensor,
) -> MeanField:
    """Writes f(values) to `out`. Both are (C, N), and `low` and `high` are the rows' extremes."""
    count, size = values.shape
    cells, modes = _FINE if operator.graph.edge_count > _FINE_FROM_EDGES else _COARSE
    spacing = ((high - low) / (cells - 1)).clamp_min(torch.finfo(values.dtype).tiny)[:, None]
    grid = Grid(low[:, None] - spacing / 2, spacing, cells)
    mass = operator.histogram(values, grid) / size
    parts = [
        _on_grid(mass[rows], spacing[rows], operator.affinity, modes)
        for rows in cached_pieces(count, 2 * cells * modes, values.device)
    ]
    spectrum, extremes, eigenfunction = (torch.cat(part) for part in zip(*parts, strict=True))
    operator.look_up(values, grid, eigenfunction, out)
    found = torch.cat([extremes.double(), spectrum], dim=1).cpu().numpy()
    return MeanField(found[:, 2:], found[:, :2].T)


def _on_grid(
    mass: torch.Tensor, spacing: torch.Tensor, affinity: Affinity, mode_count: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The kernel's eigenvalues, the similarity's extremes, and the top eigenfunction."""
    tiny, cells = torch.finfo(mass.dtype).tiny, mass.shape[1]
    lags = torch.arange(-cells, cells, device=mass.device).roll(cells)
    similarity = affinity.similarity(lags * spacing)
    least, greatest = similarity[:, :cells].aminmax(dim=1, keepdim=True)
    similarity = (similarity - greatest) / (greatest - least).clamp_min(tiny)
    pairs = torch.fft.irfft(torch.fft.rfft(mass, 2 * cells).abs().square())
    centred = similarity - (pairs * similarity).sum(dim=1, keepdim=True)
    std = (pairs * centred.square()).sum(dim=1, keepdim=True).clamp_min(1e-12).sqrt()
    kernel = torch.fft.rfft((centred / std).clamp(-affinity.limit, affinity.limit))

    # Cosines over the running sum of sqrt(mass) resolve both the bulk and the tails.
    root = mass.sqrt()
    position = (root.cumsum(dim=1) - root / 2) / root.sum(dim=1, keepdim=True)
    orders = torch.arange(mode_count, dtype=mass.dtype, device=mass.device)
    modes = torch.cos(torch.pi * orders[:, None] * position[:, None])
    weighted = modes * mass[:, None]
    applied = torch.fft.irfft(torch.fft.rfft(weighted, 2 * cells) * kernel[:, None])[..., :cells]

    # In float64, out of reach of a caller's autocast or TF32 setting.
    gram, action = (torch.cat([modes, applied], dim=1).double() @ weighted.double().mT).chunk(2, 1)
    # Ties make the modes dependent; the ridge sends such directions to eigenvalue 0.
    identity = torch.eye(mode_count, dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(gram + 1e-4 * identity).L
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
    spectrum, mixtures = torch.linalg.eigh((whitening @ action @ whitening.mT).nan_to_num(0, 0, 0))
    eigenfunction = ((whitening.mT @ mixtures[:, :, -1:]).to(applied) * applied).sum(dim=1)
    eigenfunction = eigenfunction.nan_to_num(1, 1, 1).where(eigenfunction.any(1, keepdim=True), 1)
    return spectrum, torch.cat([least, greatest], dim=1), eigenfunction

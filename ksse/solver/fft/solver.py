"""The paper's Algorithm 4: a spectrum from the FFT of first rows, refined by Rayleigh-Ritz.

It is exact only where the weights are shift-invariant, which weights made from data are not.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import elementwise

from ksse.affinity import Affinity, PaperAffinity
from ksse.arrays import positive_number, whole_number
from ksse.errors import InputError
from ksse.graph import Graph, QCGraph
from ksse.solver.channels import ChannelSolution
from ksse.solver.conventions import channel_betas, is_constant, node_features, signs
from ksse.solver.driver import FLAT_SLOPE, Status
from ksse.solver.fft.fourier import CirculantLayout, FirstRows
from ksse.solver.operator import LARGEST_STRENGTH

_BATCH_VALUES = 1 << 25  # couplings held at once
_BRACKET_GROWTH = 1.4
_SLOPE_STEP = 1e-3
_PAPER_AFFINITY = PaperAffinity()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FFTSolver:
    """A stand-in for `solve_channels` that keeps the `k_mode` lowest Fourier modes.

    Beta is the first zero of the FFT spectrum. A mode brings its cosine and its sine. The residual
    is that of the true L, and a channel is `converged` only if L is circulant to within `tol`.
    Missing `tol` is the expected outcome here, so it is logged and never raised.
    """

    k_mode: int = 5

    def __post_init__(self) -> None:
        whole_number(self.k_mode, "k_mode")

    def __call__(
        self,
        features: Any,
        graph: Graph,
        tol: float = 1e-4,
        backend: str = "auto",
        *,
        affinity: Affinity = _PAPER_AFFINITY,
        beta: Any = None,
        **iteration_options: Any,
    ) -> ChannelSolution:
        """Runs in torch on the features' device; `backend` and `iteration_options` do nothing."""
        features = node_features(features, graph, affinity)
        if not isinstance(graph, QCGraph):
            raise InputError("the FFT solver needs a quasi-cyclic graph; use the exact solver")
        layout = CirculantLayout(graph, features.device)
        size, count = features.shape
        tol, given = positive_number(tol, "tol"), channel_betas(beta, count)
        dtype = torch.promote_types(features.dtype, torch.float32)
        statistics = torch.zeros(6, count, dtype=torch.float64)
        eigenvectors, embedding = features.new_zeros((2, count, size), dtype=dtype)
        status = [Status.CONSTANT] * count

        varying = ~is_constant(features.amin(dim=0).to(dtype), features.amax(dim=0).to(dtype))
        step = max(1, _BATCH_VALUES // max(2 * graph.edge_count, 4 * graph.blocks * size))
        memory = eigenvectors.new_empty(min(step, count), len(layout.shift), layout.side)
        for channels in varying.cpu().nonzero()[:, 0].split(step) if varying.any() else ():
            values = features[:, channels].T.to(dtype).contiguous()  # a copy
            couplings = memory[: len(values)]
            for row, channel in enumerate(channels.tolist()):
                statistics[4:, channel] = _fill_couplings(
                    couplings[row], values[row], layout, affinity
                )
            fixed = None if given is None else given[channels.numpy()]
            found = self._solve(layout, couplings, tol, fixed)
            vectors, scale, statistics[:4, channels], verdicts = found
            vectors *= signs(values, vectors)
            eigenvectors[channels], embedding[channels] = vectors, size**0.5 * scale * vectors
            for channel, verdict in zip(channels.tolist(), verdicts, strict=True):
                status[channel] = verdict

        found_beta, residual, eigenvalue, slope, mean, std = statistics
        if missed := status.count(Status.NOT_CONVERGED):
            log.warning(
                "The FFT solver missed tol=%g on %d of %d channels (median residual %.2g): "
                "their weights are not shift-invariant",
                *(tol, missed, count, residual.median()),
            )
        return ChannelSolution(
            beta=found_beta,
            residual=residual,
            eigenvalue=eigenvalue,
            slope=slope,
            mean=mean,
            std=std,
            status=status,
            eigenvectors=eigenvectors.T,
            embedding=embedding.T,
            backend="fft",
        )

    def _solve(
        self,
        layout: CirculantLayout,
        couplings: torch.Tensor,
        tol: float,
        fixed: np.ndarray | None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[Status]]:
        """v and S as (C, N); rows of beta, residual, eigenvalue and slope; and the statuses.

        `couplings` is overwritten.
        """
        first_rows, rows = FirstRows(layout, couplings), np.arange(len(couplings))
        largest = torch.maximum(couplings.amax(dim=(1, 2)), -couplings.amin(dim=(1, 2)))
        ceiling = LARGEST_STRENGTH / largest.clamp_min(1).cpu().double().numpy()
        if fixed is None:
            beta, crosses = _first_zero(first_rows, ceiling, tol)
        else:
            beta, crosses = np.minimum(fixed, ceiling), np.ones(len(rows), dtype=bool)
        lowest = first_rows.lowest(beta, rows)
        slope = (first_rows.lowest(beta * (1 + _SLOPE_STEP), rows) - lowest) / _SLOPE_STEP
        frequencies, profiles = first_rows.lowest_modes(beta, self.k_mode)

        vectors, scale = couplings.new_empty(2, len(rows), layout.size)
        eigenvalue, vector_residual = np.empty((2, len(rows)))
        verdicts = []
        for row in rows:
            matrix = couplings[row]
            scale[row] = layout.to_scaled_weights(matrix, float(beta[row]))
            vectors[row], eigenvalue[row], vector_residual[row] = layout.rayleigh_ritz(
                matrix, frequencies[row], profiles[row]
            )
            error = np.hypot(vector_residual[row], eigenvalue[row] if fixed is None else 0)
            if not largest[row]:
                vectors[row] = 0
                verdicts.append(Status.ILL_CONDITIONED)
            elif not crosses[row]:
                verdicts.append(Status.NO_CROSSING)
            # Only for a circulant does the FFT show that no eigenvalue lies lower.
            elif not (error <= tol and layout.distance_from_circulant(matrix) <= tol):
                verdicts.append(Status.NOT_CONVERGED)
            else:
                flat = fixed is None and abs(slope[row]) < FLAT_SLOPE
                verdicts.append(Status.ILL_CONDITIONED if flat else Status.CONVERGED)
        table = np.stack([beta, np.hypot(eigenvalue, vector_residual), eigenvalue, slope])
        return vectors, scale, torch.from_numpy(table), verdicts


def _fill_couplings(
    out: torch.Tensor, values: torch.Tensor, layout: CirculantLayout, affinity: Affinity
) -> torch.Tensor:
    """Write one channel's J to `out`; return its similarities' mean and std."""
    for piece, near, far in layout.at_ends(values):
        out[piece] = affinity.similarity(far.sub_(near))
    mean = out.mean()
    # Tiny similarities would underflow when squared.
    unit = mean.abs().clamp_min(torch.finfo(out.dtype).tiny)
    spread = (out.sub_(mean).div_(unit).norm(dim=1).square().sum() / out.numel()).sqrt()
    spread *= spread > 4 * torch.finfo(out.dtype).eps
    out.div_(spread if spread else torch.inf).clamp_(-affinity.limit, affinity.limit)
    return torch.stack([mean, spread * unit]).cpu()


def _first_zero(
    first_rows: FirstRows, ceiling: np.ndarray, tol: float
) -> tuple[np.ndarray, np.ndarray]:
    """Where each FFT spectrum first touches zero, or its ceiling; and whether it does."""
    above = np.minimum(first_rows.safe_beta(), ceiling)
    below, crosses = np.zeros_like(above), np.zeros(len(above), dtype=bool)
    rows = np.arange(len(above))
    while len(rows):
        # A spectrum that only approaches zero must not cross by rounding.
        crosses[rows] = first_rows.lowest(above[rows], rows) < -first_rows.rounding
        rows = rows[~crosses[rows] & (above[rows] < ceiling[rows])]
        below[rows] = above[rows]
        above[rows] = np.minimum(above[rows] * _BRACKET_GROWTH, ceiling[rows])
    if len(rows := np.flatnonzero(crosses)):
        root = elementwise.find_root(
            first_rows.lowest,
            (below[rows], above[rows]),
            args=(rows,),
            tolerances={"fatol": max(tol / 100, first_rows.rounding / 10)},
        )
        above[rows] = np.where(root.success, root.x, below[rows])
    return above, crosses

"""Fourier analysis of a weighted quasi-cyclic graph, for the FFT solver.

Edge values are held as (diagonals, p): entry (k, r) joins node r of the k-th diagonal's block row
to node r + shift of its block column. Every edge appears once from each end.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ksse.graph import QCGraph

_DEPENDENT = 1e-4  # the squared norm under which a basis vector only repeats the others
_PIECE_VALUES_ON_CPU = 1 << 16  # temporaries this small stay in cache, and cause no page faults


class CirculantLayout:
    def __init__(self, graph: QCGraph, device: torch.device) -> None:
        self.side, self.blocks, self.size = graph.circulant_size, graph.blocks, graph.size
        self.row, self.column, self.shift = torch.tensor(graph.diagonals.T, device=device)
        self.degrees = np.bincount(graph.diagonals[:, 0], minlength=self.blocks).tolist()
        step = max(1, _PIECE_VALUES_ON_CPU // self.side) if device.type == "cpu" else len(self.row)
        self._pieces = [slice(first, first + step) for first in range(0, len(self.row), step)]
        # Row r of this table holds exp(2 pi i r / p).
        turns = torch.arange(self.side, device=device, dtype=torch.float64) / self.side
        self._roots = torch.polar(torch.ones_like(turns), 2 * torch.pi * turns)

    def at_ends(self, nodes: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """A few diagonals at a time: which ones, and the values at their near and far ends."""
        by_block = nodes.view(self.blocks, self.side)
        windows = by_block.repeat(1, 2).flatten().unfold(0, self.side, 1)
        starts = 2 * self.side * self.column + self.shift
        for piece in self._pieces:
            near = by_block if self.blocks == 1 else by_block[self.row[piece]]
            yield piece, near, windows.index_select(0, starts[piece])

    def to_scaled_weights(self, couplings: torch.Tensor, beta: float) -> torch.Tensor:
        """Turn J into M = S W S in place; return the diagonal of S."""
        stiffness = couplings.new_ones(self.blocks, self.side)
        for piece in self._pieces:
            couplings[piece], squares = weights_and_squares(beta * couplings[piece])
            self._add_to_blocks(stiffness, piece, squares)
        scale = stiffness.rsqrt_().flatten()
        for piece, near, far in self.at_ends(scale):
            couplings[piece].mul_(far.mul_(near))
        return scale

    def distance_from_circulant(self, matrix: torch.Tensor) -> float:
        """The largest row sum of |M - the circulant that its first rows generate|."""
        sums = matrix.new_zeros(self.blocks, self.side)
        self._add_to_blocks(sums, slice(None), (matrix - matrix[:, :1]).abs_())
        return float(sums.max())

    def _add_to_blocks(self, sums: torch.Tensor, piece: slice, values: torch.Tensor) -> None:
        """Add each diagonal's `values` to its block row of `sums`."""
        if sums.is_cpu:
            sums.index_add_(0, self.row[piece], values)
        else:  # this sorts on a GPU, where the atomics of `index_add_` would change the bits
            sums.index_put_((self.row[piece],), values, accumulate=True)

    def rayleigh_ritz(
        self, matrix: torch.Tensor, frequencies: torch.Tensor, profiles: torch.Tensor
    ) -> tuple[torch.Tensor, float, float]:
        """The best v among the modes, its v^T L v, and ||L v - (v^T L v) v||.

        Mode k is profiles[block, k] exp(2 pi i frequencies[k] r / p) at node r of a block.
        """
        positions = torch.arange(self.side, device=matrix.device)
        waves = self._roots[torch.outer(positions, frequencies) % self.side]  # (p, K)
        # A shift only turns a wave, so M times all the modes is one small product a block row.
        turned = torch.view_as_real(profiles[self.column] * waves[self.shift]).flatten(1)
        parts = zip(matrix.split(self.degrees), turned.to(matrix).split(self.degrees), strict=True)
        sums = torch.stack([part.T @ factors for part, factors in parts]).double()
        images = torch.view_as_complex(sums.view(self.blocks, self.side, -1, 2)) * waves
        basis = torch.view_as_real(profiles[:, None] * waves).reshape(self.size, -1)
        images = torch.view_as_real(images).reshape(self.size, -1)

        # At frequencies 0 and p / 2 the sine vanishes or repeats the cosine.
        norms, directions = torch.linalg.eigh(basis.T @ basis / self.side)
        kept = norms > _DEPENDENT
        whiten = directions[:, kept] / (norms[kept] * self.side).sqrt()
        thetas, mixtures = torch.linalg.eigh(whiten.T @ (basis.T @ images) @ whiten)
        mixture = whiten @ mixtures[:, -1]
        vector = basis @ mixture
        return vector, float(1 - thetas[-1]), float((images @ mixture - thetas[-1] * vector).norm())


def weights_and_squares(strengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """sinh(2a) / 2 and sinh(a)^2, from one exponential."""
    rising = strengths.exp()
    falling = rising.reciprocal()
    sinh = (rising - falling).mul_(0.5)
    return falling.add_(sinh).mul_(sinh), sinh.square_()


class FirstRows:
    """The spectrum that L would have if the first row of each block generated the whole block."""

    def __init__(self, layout: CirculantLayout, couplings: torch.Tensor) -> None:
        """`couplings` is (C, diagonals, p)."""
        self.layout = layout
        self.rounding = 100 * torch.finfo(couplings.dtype).eps
        self._couplings = couplings[:, :, 0].clone()
        # A first row needs S at its own node and at each neighbour, and so their edges too.
        blocks = torch.cat([torch.arange(layout.blocks).to(layout.column), layout.column])
        offsets = torch.cat([layout.shift.new_zeros(layout.blocks), layout.shift])
        degrees = blocks.new_tensor(layout.degrees)
        slots = torch.arange(max(layout.degrees)).to(blocks)
        diagonals = (degrees.cumsum(0) - degrees)[blocks, None] + slots
        present = slots < degrees[blocks, None]
        self._nearby = couplings[:, diagonals * present, offsets[:, None]] * present

    def safe_beta(self) -> np.ndarray:
        """A beta below the first zero: there no row's weights sum to 1."""
        largest_sum = self._nearby.abs().sum(dim=2).amax(dim=1)
        return 0.7 / largest_sum.clamp_min(1).cpu().double().numpy()

    def lowest(self, beta: np.ndarray, rows: np.ndarray) -> np.ndarray:
        spectrum = self._spectrum(self._symbols(beta, rows))
        return 1 - spectrum.amax(dim=1).cpu().double().numpy()

    def lowest_modes(self, beta: np.ndarray, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Frequencies (C, K), and profiles over the blocks (C, blocks, K)."""
        symbols, blocks = self._symbols(beta, np.arange(len(beta))), self.layout.blocks
        spectrum = self._spectrum(symbols)
        best = spectrum.topk(min(count, spectrum.shape[1])).indices
        frequencies, ranks = best // blocks, best % blocks
        chosen = symbols.take_along_dim(frequencies[..., None, None], dim=1).to(torch.complex128)
        profiles = torch.linalg.eigh(chosen.cpu())[1].to(chosen.device)
        profiles = profiles.take_along_dim(ranks[..., None, None], dim=3)
        return frequencies, profiles[..., 0].mT

    def _spectrum(self, symbols: torch.Tensor) -> torch.Tensor:
        if self.layout.blocks == 1:
            return symbols.real.flatten(1)
        # cuSOLVER fails on tens of thousands of matrices at once.
        return torch.linalg.eigvalsh(symbols.cpu()).to(symbols.device).flatten(1)

    def _symbols(self, beta: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        """M at each frequency up to p / 2, as Hermitian (C, frequencies, blocks, blocks)."""
        layout, factor = self.layout, self._couplings.new_tensor(beta)[:, None]
        squares = weights_and_squares(self._nearby[rows] * factor[..., None])[1]
        own, far = (1 + squares.sum(dim=2)).rsqrt().tensor_split([layout.blocks], dim=1)
        entries = weights_and_squares(self._couplings[rows] * factor)[0] * own[:, layout.row] * far
        first_rows = entries.new_zeros(len(rows), layout.blocks, layout.blocks, layout.side)
        first_rows[:, layout.row, layout.column, layout.shift] = entries
        symbols = torch.fft.rfft(first_rows).conj().movedim(3, 1)
        return (symbols + symbols.mH) / 2

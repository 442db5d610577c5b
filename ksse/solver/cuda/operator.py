"""The operator for GPUs: one launch is a whole round for every channel of a batch."""

from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.graph import Graph, QCGraph
from ksse.solver.cuda import runtime
from ksse.solver.operator import (
    ROUND_STEPS,
    SAFE_GAP,
    Batch,
    Operator,
    Round,
    StoppingRule,
    kernel_couplings,
)

_ROUND_FIGURES = Round._fields.index("ratio")
_WARP = 32
_NODES_PER_WARP = 128
_MOST_WARPS = 32
_EXTEND_THREADS = 256
_QUERIES_PER_THREAD = 8  # as in the kernel


class CudaOperator(Operator):
    name = "cuda"

    def __init__(self, graph: Graph, affinity: Affinity, device: torch.device) -> None:
        super().__init__(graph, affinity, device, torch.float32)
        if isinstance(graph, QCGraph):
            side, (row, column, shift) = graph.circulant_size, graph.diagonals.T
            bounds = np.searchsorted(row, np.arange(graph.blocks + 1))
            entries = np.stack([column * side, shift], axis=1)
        else:
            numbered = graph.adjacency(np.arange(1, graph.edge_count + 1, dtype=np.int32))
            side, bounds, entries = 0, numbered.indptr, numbered.indices
            self._entry_edges = torch.from_numpy(numbered.data - 1)
        layout = self._upload(bounds, np.int64), self._upload(entries, np.int32)
        self._layout = *layout, np.int32(side), np.int32(graph.size)
        self.threads = _WARP * min(_MOST_WARPS, -(-graph.size // _NODES_PER_WARP))
        self._blocks = runtime.resident_blocks(device, self.threads)
        # A block's slot holds (x, y) and the Lanczos basis, and starts on a cache line.
        self._slot_size = _WARP * -(-(ROUND_STEPS + 3) * graph.size // _WARP)

    def batch_size(self, memory_budget: int) -> int:
        self._blocks = max(1, min(self._blocks, memory_budget // 2 // (4 * self._slot_size)))
        return self._channels_within(memory_budget - 4 * self._slot_size * self._blocks)

    def edge_sums(self, values: torch.Tensor, frames: np.ndarray) -> np.ndarray:
        constants = np.pad(frames, ((0, 0), (0, 1)), constant_values=np.inf)
        return self._run("edge_sums", constants, 2, values) / 2

    def lanczos(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, rule: StoppingRule
    ) -> Round:
        out = self._run(
            "lanczos",
            kernel_couplings(batch.mean[rows], batch.std[rows], beta, self.affinity),
            _ROUND_FIGURES,
            *self._channels(batch, rows),
            batch.scale,
            self._upload(np.stack(rule[:4], axis=1), np.float64),
            np.int32(ROUND_STEPS),
            np.float64(SAFE_GAP),
        )
        # The kernel stores no weights, so it has nothing to gain from moving beta.
        return Round.unmoved(*out.T)

    def slope(
        self, batch: Batch, rows: np.ndarray, beta: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        constants = kernel_couplings(batch.mean[rows], batch.std[rows], beta, self.affinity)
        arguments = *self._channels(batch, rows), self._upload(theta, np.float64)
        return self._run("slopes", constants, 1, *arguments)[:, 0]

    def _channels(self, batch: Batch, rows: np.ndarray) -> tuple[Any, ...]:
        values = batch.values
        if batch.given:
            self._entry_edges = self._entry_edges.to(self.device)
            values = values.index_select(1, self._entry_edges)
        given_count = np.int64(values.shape[1] if batch.given else 0)
        return values, given_count, self._upload(rows, np.int64), batch.iterate

    def _upload(self, array: np.ndarray, dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, dtype=dtype)).to(self.device)

    def _run(self, kernel: str, constants: np.ndarray, outputs: int, *arguments: Any) -> np.ndarray:
        """Launch a task for each row of `constants`, and wait for its `outputs` numbers."""
        count = len(constants)
        blocks = min(self._blocks, count)
        out = torch.empty(count, outputs, dtype=torch.float64, device=self.device)
        runtime.launch(
            self.affinity.formula,
            kernel,
            self.device,
            blocks,
            self.threads,
            *self._layout,
            torch.zeros(1, dtype=torch.int32, device=self.device),
            np.int32(count),
            torch.empty(blocks, self._slot_size, dtype=torch.float32, device=self.device),
            np.int64(self._slot_size),
            self._upload(constants, np.float32),
            *arguments,
            out,
        )
        return out.cpu().numpy()


def extend_on_gpu(
    queries: torch.Tensor,
    neighbours: torch.Tensor,
    known: torch.Tensor,
    couplings: torch.Tensor,
    affinity: Affinity,
) -> torch.Tensor:
    """`extend_in_torch` in one launch, for contiguous float32 tensors on one GPU."""
    out = torch.empty_like(queries)
    threads = -(-len(queries) // _QUERIES_PER_THREAD) * queries.shape[1]
    runtime.launch(
        affinity.formula,
        "extend",
        queries.device,
        -(-threads // _EXTEND_THREADS),
        _EXTEND_THREADS,
        queries,
        np.int64(len(queries)),
        np.int32(queries.shape[1]),
        neighbours,
        known,
        np.int32(len(neighbours)),
        couplings,
        np.float32(1 / affinity.width),
        out,
    )
    return out

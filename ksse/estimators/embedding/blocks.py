"""Transductive prediction: queries take over the thawed nodes, a block at a time."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ksse.estimators.dense import nodes_fit_gpu
from ksse.estimators.embedding.frozen import FrozenSolution, Solve, count_statuses

_VALUES_AT_ONCE = 1 << 18  # a product this small stays in cache


@dataclass(frozen=True)
class Block:
    embedding: torch.Tensor  # of its queries
    anchor_embedding: torch.Tensor  # of `FrozenSolution.anchors`, in the same solve
    record: dict[str, Any]  # how the solve went


@dataclass
class BlockSolver:
    """Every block starts from the fitted solution, so none depends on the blocks before it."""

    fitted: FrozenSolution
    solve: Solve
    reuse_beta: bool
    device: torch.device
    _taken: torch.Tensor | None = field(default=None, init=False)  # the last block's nodes

    def embed(self, queries: torch.Tensor, guess: torch.Tensor, nodes: torch.Tensor) -> Block:
        """The exact solution with the queries on `nodes`, where the solve starts from `guess`."""
        fitted, (features, start) = self.fitted, self._working_copies
        if self._taken is not None and not torch.equal(self._taken, nodes):
            _put(features, self._taken, _take(fitted.features, self._taken))
            _put(start, self._taken, _take(fitted.embedding, self._taken))
        self._taken = nodes
        _put(features, nodes, queries)
        _put(start, nodes, guess)
        beta = {"beta": fitted.beta} if self.reuse_beta else {}
        found = self.solve(
            features, fitted.graph, affinity=fitted.affinity, start=(fitted.beta, start), **beta
        )
        embedding = _take(found.embedding, nodes)
        # Signs are aligned on the nodes that the two graphs share.
        on_queries = (guess.to(embedding) * embedding).sum(0)
        signs = torch.where(_column_products(start, found.embedding) < on_queries, -1, 1)

        drift = found.beta / fitted.beta - 1
        if self.reuse_beta:  # one Newton step says how far the true crossing has moved
            drift = found.eigenvalue / fitted.slope
        record = {
            "beta_drift": drift.abs()[fitted.converged].float(),
            "max_residual": float(found.residual.max()),
            "status": count_statuses(found.status),
        }
        return Block(embedding * signs, _take(found.embedding, fitted.anchors) * signs, record)

    @cached_property
    def _working_copies(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Made once for all blocks, and only if one has to be solved."""
        features, embedding = self.fitted.features, self.fitted.embedding
        # From host memory, the solver uploads as many channels at a time as there is room for.
        device = self.device if nodes_fit_gpu(features.shape, self.device) else features.device
        return features.to(device, copy=True), embedding.to(device, copy=True)


@dataclass(frozen=True)
class BlockPrediction:
    """Transductive probabilities, with a record of each block's solve."""

    probabilities: np.ndarray
    blocks: list[dict[str, Any]]

    def summary(self) -> dict[str, Any]:
        """Drift is |beta of a block / beta of the fit - 1|, over blocks and converged channels."""
        drift = torch.cat([block["beta_drift"] for block in self.blocks])
        return {
            "blocks": len(self.blocks),
            "beta_drift_median": float(drift.median()) if len(drift) else None,
            "beta_drift_max": float(drift.max()) if len(drift) else None,
            "max_residual": max(block["max_residual"] for block in self.blocks),
            "status": dict(sum((Counter(block["status"]) for block in self.blocks), Counter())),
        }


# Node arrays are column-major, so these walk them channel by channel.


def _take(matrix: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
    return matrix.T.gather(1, nodes.to(matrix.device).expand(matrix.shape[1], -1)).T


def _put(matrix: torch.Tensor, nodes: torch.Tensor, rows: torch.Tensor) -> None:
    matrix.T.scatter_(1, nodes.to(matrix.device).expand(matrix.shape[1], -1), rows.to(matrix).T)


def _column_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    step = max(1, _VALUES_AT_ONCE // len(left)) if left.is_cpu else left.shape[1]
    pairs = zip(left.split(step, 1), right.split(step, 1), strict=True)
    return torch.cat([(first * second).sum(0) for first, second in pairs])

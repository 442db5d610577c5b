"""The solved graph of training rows, and the embedding of further rows with no solve."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.graph import Graph
from ksse.graph.construction import restore_graph
from ksse.solver import ChannelSolution, Status, extend_embedding, lowest_eigenvalue

# `solve_channels`, or a stand-in, with every option bound but the affinity, `start` and `beta`.
Solve = Callable[..., ChannelSolution]

_ANCHORS = 2_048
_CURVE_CHANNELS = 8
_CURVE_BETAS = np.linspace(0.125, 1.5, 12)  # as multiples of the critical beta


@dataclass(frozen=True)
class Neighbourhood:
    """Solved nodes that each query is joined to: all that the inductive formula needs."""

    features: torch.Tensor  # (K, D)
    embedding: torch.Tensor
    beta: torch.Tensor  # (D,)
    mean: torch.Tensor
    std: torch.Tensor
    affinity: Affinity

    def embed(self, rows: torch.Tensor, backend: str) -> torch.Tensor:
        solution = self.embedding, self.beta, self.mean, self.std
        return extend_embedding(rows, self.features, *solution, self.affinity, backend)

    def state(self) -> dict[str, Any]:
        return _plain_fields(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "affinity": Affinity(**state["affinity"])})


@dataclass(frozen=True)
class FrozenSolution:
    """The graph with a training row on every node, solved."""

    graph: Graph
    affinity: Affinity
    rows: torch.Tensor  # (N,) each node's training row, by its place in hash order
    thawed: torch.Tensor  # the nodes that queries take over
    features: torch.Tensor  # (N, D), scaled, and column-major as the solver reads them
    embedding: torch.Tensor  # (N, D)
    beta: torch.Tensor  # (D,), as are the rest
    residual: torch.Tensor
    slope: torch.Tensor
    mean: torch.Tensor
    std: torch.Tensor
    status: list[Status]
    backend: str

    @classmethod
    def found(cls, solution: ChannelSolution, **problem: Any) -> Self:
        kept = {field.name for field in fields(cls)} - problem.keys()
        return cls(**problem, **{name: getattr(solution, name) for name in kept})

    def neighbourhood(self, rng: np.random.Generator) -> Neighbourhood:
        """A random set of frozen nodes, as large as a node's own neighbourhood."""
        frozen, degree = self.frozen, round(2 * self.graph.edge_count / self.graph.size)
        nodes = torch.from_numpy(rng.choice(frozen, degree, replace=degree > len(frozen)))
        values = self.features[nodes].contiguous(), self.embedding[nodes].float().contiguous()
        return Neighbourhood(*values, self.beta, self.mean, self.std, self.affinity)

    @cached_property
    def frozen(self) -> np.ndarray:
        return np.delete(np.arange(self.graph.size), self.thawed.numpy())

    @cached_property
    def anchors(self) -> torch.Tensor:
        """Frozen nodes, spread over the graph, by which an embedding is related to the features."""
        return torch.from_numpy(self.frozen[:: math.ceil(len(self.frozen) / _ANCHORS)].copy())

    @cached_property
    def anchor_values(self) -> torch.Tensor:
        return self.features[self.anchors].contiguous()

    @property
    def converged(self) -> torch.Tensor:
        return torch.tensor([status == Status.CONVERGED for status in self.status])

    def eigenvalue_curves(self, backend: str) -> dict[str, list[Any]]:
        """lambda_min against beta, for channels from the lowest critical beta to the highest."""
        ranked = self.converged.nonzero()[:, 0][self.beta[self.converged].argsort(stable=True)]
        count = min(_CURVE_CHANNELS, len(ranked))
        channels = ranked[torch.linspace(0, len(ranked) - 1, count).long()]
        betas = torch.outer(self.beta[channels], torch.from_numpy(_CURVE_BETAS))
        eigenvalues = torch.zeros_like(betas)
        if count:
            columns = self.features[:, channels.repeat_interleave(len(_CURVE_BETAS))]
            options = {"affinity": self.affinity, "backend": backend, "tol": 3e-3, "strict": False}
            eigenvalues = lowest_eigenvalue(columns, self.graph, betas.flatten(), **options)
        return {
            "channels": channels.tolist(),
            "critical_beta": self.beta[channels].tolist(),
            "beta": betas.tolist(),
            "eigenvalue": eigenvalues.view_as(betas).tolist(),
        }

    def summary(self) -> dict[str, Any]:
        beta = self.beta[self.converged].numpy()
        return {
            "graph_size": self.graph.size,
            "column_weight": getattr(self.graph, "column_weight", None),
            "frozen": self.graph.size - len(self.thawed),
            "thawed": len(self.thawed),
            "backend": self.backend,
            "status": count_statuses(self.status),
            "max_residual": float(self.residual.max()),
            "beta_min_median_max": np.quantile(beta, [0, 0.5, 1]).tolist() if len(beta) else None,
        }

    def state(self) -> dict[str, Any]:
        status = [str(status) for status in self.status]
        return {**_plain_fields(self), "graph": self.graph.state(), "status": status}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        rebuilt = {
            "graph": restore_graph(state["graph"]),
            "affinity": Affinity(**state["affinity"]),
            "status": [Status(status) for status in state["status"]],
        }
        return cls(**{**state, **rebuilt})


def count_statuses(statuses: Iterable[Status]) -> dict[str, int]:
    return dict(Counter(map(str, statuses)))


def _plain_fields(solved: Neighbourhood | FrozenSolution) -> dict[str, Any]:
    values = {field.name: getattr(solved, field.name) for field in fields(solved)}
    tensors = {name: v.cpu() for name, v in values.items() if isinstance(v, torch.Tensor)}
    affinity = {name: _plain(value) for name, value in asdict(solved.affinity).items()}
    return {**values, **tensors, "affinity": affinity}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value

"""The settings that `KSSEEmbedding` and `KSSEClassifier` have in common."""

from dataclasses import asdict
from typing import Any, Self

from ksse.affinity import Affinity, GaussianAffinity, PaperAffinity
from ksse.arrays import positive_number, whole_number
from ksse.devices import choose_device
from ksse.errors import InputError
from ksse.estimators.base import FeatureEstimator
from ksse.estimators.embedding.frozen import Solve
from ksse.estimators.embedding.placement import GraphFamily, GraphTransform
from ksse.graph import Graph
from ksse.graph.general import check_graph_limits
from ksse.solver.backends import resolve_backend

_PREFIX = "affinity__"


def protocol_affinity(protocol: str) -> Affinity:
    """Under a wide Gaussian the eigenvector is nearly linear in its channel, and loses least."""
    return PaperAffinity() if protocol == "paper" else GaussianAffinity(width=2.0)


def changed_affinity(affinity: Affinity, **changes: Any) -> Affinity:
    fields = asdict(affinity)
    if unknown := changes.keys() - fields.keys():
        raise InputError(f"an affinity has {', '.join(fields)}, but no {min(unknown)}")
    return Affinity(**fields | changes) if changes else affinity


class EmbeddingSettings(FeatureEstimator):
    mode: str
    protocol: str
    column_weight: int | None
    graph_size: int | None
    thawed_per_class: int | None
    graph: Graph | GraphFamily | None
    affinity: Affinity | None
    reuse_beta: bool
    tol: float
    backend: str
    distributed: bool
    solver: Solve | None
    graph_transform: GraphTransform | None

    def check_settings(self) -> None:
        """Refuse what no data could make right."""
        self._check_choice("mode", ("transductive", "inductive"))
        self._check_choice("protocol", ("default", "paper"))
        self._affinity()
        for name in "column_weight", "graph_size", "thawed_per_class":
            if (value := getattr(self, name)) is not None:
                whole_number(value, name)
        if self.graph_size is not None:
            check_graph_limits(self.graph_size, 0)
        resolve_backend(self.backend, positive_number(self.tol, "tol"))
        choose_device(self.device)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        if deep and isinstance(self.affinity, Affinity | None):
            params |= {_PREFIX + name: value for name, value in asdict(self._affinity()).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """An affinity is immutable, so `affinity__width` and its kin replace it by another."""
        nested = [name for name in params if name.startswith(_PREFIX)]
        changes = {name.removeprefix(_PREFIX): params.pop(name) for name in nested}
        super().set_params(**params)
        if changes:
            current = self._affinity()
            if (changed := changed_affinity(current, **changes)).__dict__ != current.__dict__:
                self.affinity = changed
        return self

    def _affinity(self) -> Affinity:
        if not isinstance(self.affinity, Affinity | None):
            raise InputError(f"affinity must be an Affinity or None, not {self.affinity!r}")
        return self.affinity or protocol_affinity(self.protocol)

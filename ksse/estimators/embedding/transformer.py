"""Kohn-Sham Spectral Embedding as a scikit-learn transformer."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from ksse import digests
from ksse.affinity import Affinity
from ksse.arrays import row_chunks
from ksse.devices import choose_device
from ksse.errors import InputError
from ksse.estimators.base import as_labels
from ksse.estimators.dense import (
    choose_backend,
    fill,
    gather,
    gather_columns,
    host_matrix,
    on_its_device,
)
from ksse.estimators.embedding import placement as layout
from ksse.estimators.embedding.blocks import Block, BlockSolver
from ksse.estimators.embedding.channels import NodeValues
from ksse.estimators.embedding.frozen import FrozenSolution, Neighbourhood, Solve
from ksse.estimators.embedding.settings import EmbeddingSettings
from ksse.estimators.labelled import HashedRows, LabelledRows
from ksse.estimators.sampling import merge_hashes
from ksse.estimators.timing import Stopwatch
from ksse.graph import Graph
from ksse.solver import solve_channels
from ksse.solver.backends import resolve_backend

log = logging.getLogger(__name__)

_NEIGHBOURHOODS = 64  # that the training rows without a node are shared among
_LEAST_ROWS_PER_NEIGHBOURHOOD = 256


class KSSEEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, EmbeddingSettings):
    """Each channel's critical eigenvector, as float32 rows in input order.

    Args:
        mode: "transductive" solves the graph again for each block of queries. "inductive" embeds
            each query by itself, with no solve.
        protocol: "default" conditions the channels for the graph. "paper" takes them as they are.
        column_weight, graph_size, thawed_per_class: None fits them to the data.
        graph: A `Graph`, or a function of `size`, `column_weight` and `seed` that makes one. Rows
            are dealt onto its nodes at random.
        affinity: By default a Gaussian of width 2, or the paper's under its protocol.
        reuse_beta: Keep the fit's temperatures for every block, and solve for the vectors only.
        tol, backend, distributed: As in `solve_channels`.
        solver: A stand-in for `solve_channels`, with its signature.
        graph_transform: Takes the graph, its training features and the affinity; returns the
            graph to use and a record in plain values, as `ksse.analysis.Surgery` does.
    """

    stored_name = "KSSEEmbedding"
    node_values_: NodeValues
    node_hashes_: np.ndarray
    solution_: FrozenSolution
    summary_: dict[str, Any]

    def __init__(
        self,
        mode: str = "transductive",
        *,
        protocol: str = "default",
        column_weight: int | None = None,
        graph_size: int | None = None,
        thawed_per_class: int | None = None,
        graph: Graph | layout.GraphFamily | None = None,
        affinity: Affinity | None = None,
        reuse_beta: bool = False,
        tol: float = 1e-4,
        backend: str = "auto",
        device: str = "auto",
        distributed: bool = False,
        solver: Solve | None = None,
        graph_transform: layout.GraphTransform | None = None,
        random_state: Any = 0,
    ) -> None:
        self.mode = mode
        self.protocol = protocol
        self.column_weight = column_weight
        self.graph_size = graph_size
        self.thawed_per_class = thawed_per_class
        self.graph = graph
        self.affinity = affinity
        self.reuse_beta = reuse_beta
        self.tol = tol
        self.backend = backend
        self.device = device
        self.distributed = distributed
        self.solver = solver
        self.graph_transform = graph_transform
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Class labels, if given, only stratify the frozen rows and count the classes."""
        return self.fit_rows(self._begin_fit(X, y))

    @on_its_device
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        train = self._begin_fit(X, y)
        result = np.empty((len(train), self.fit_rows(train).n_features_in_), np.float32)
        start = 0
        for chunk in self.embed_training_rows(train):
            result[train.rows[start : start + len(chunk)]] = chunk.cpu().numpy()
            start += len(chunk)
        return result

    @on_its_device
    def transform(self, X: Any) -> np.ndarray:
        """In transductive mode, a row that sits on the fitted graph gets its node's embedding."""
        if self.mode == "inductive":
            rows = self._queries(X)
            return fill(host_matrix(rows.shape), self.embed_inductively(rows)).numpy()
        queries = self.as_hashed_in_training(self._hashed_queries(X))
        distinct, place = merge_hashes(queries.hashes)
        nodes = self._nodes_of(queries.hashes[distinct])
        result = np.empty((len(distinct), self.n_features_in_), np.float32)
        result[nodes >= 0] = self.solution_.embedding[nodes[nodes >= 0]].cpu().numpy()
        new = np.flatnonzero(nodes < 0)
        for members, solve in self.blocks(queries, distinct[new]):
            result[new[members]] = solve().embedding.cpu().numpy()
        return result[place]

    def summary(self) -> dict[str, Any]:
        return dict(self.summary_)

    @on_its_device
    def eigenvalue_curves(self) -> dict[str, list[Any]]:
        return self.solution_.eigenvalue_curves(resolve_backend(self._backend))

    @property
    def graph_(self) -> Graph:
        return self.solution_.graph

    # The classifier is built on the methods from here to `place`.

    @on_its_device
    def fit_rows(self, train: LabelledRows, share: Self | None = None) -> Self:
        """`share` lends its solve of the same problem."""
        timed = Stopwatch(choose_device(self.device))
        self.n_features_in_, self.fit_seconds_ = train.features.shape[1], timed.seconds
        with timed("place"):
            placement = self.place(train)
            self.frozen_rows_ = placement.frozen_rows
        with timed("graph"):
            graph = layout.build_graph(
                self.graph, len(placement.rows), self.column_weight, self.seed_, self.protocol
            )
            layout.check_ignores_data(graph, train.features)
        self.problem_ = self._problem(train, placement, graph)
        if share is None:
            self._solve_frozen(train, placement, graph, timed)
        elif self.can_share(share):
            self.node_values_, self.solution_ = share.node_values_, share.solution_
            self.node_hashes_, self.summary_ = share.node_hashes_, share.summary()
        else:
            raise InputError("share must hold a solve of the same data, with the same settings")
        self.constant_ = (self.node_values_.scale.factor == 0).nonzero()[:, 0]
        self.neighbourhood_ = self.solution_.neighbourhood(np.random.default_rng([self.seed_, 1]))
        return self._end_fit()

    def can_share(self, other: Self) -> bool:
        return (
            hasattr(other, "solution_")
            and other.problem_ == self.problem_
            and _same_function(other.solver, self.solver)
            and _same_function(other.graph_transform, self.graph_transform)
        )

    def embed_inductively(
        self, features: torch.Tensor, rows: np.ndarray | None = None
    ) -> Iterator[torch.Tensor]:
        for chunk in self._values(features, rows):
            yield self.embed_values(chunk)

    def embed_values(self, values: torch.Tensor) -> torch.Tensor:
        return self.neighbourhood_.embed(values, self._backend)

    def embed_training_rows(self, train: LabelledRows) -> Iterator[torch.Tensor]:
        """In transductive mode a row has its node's embedding, or else the inductive formula's.

        The formula's neighbours then change among the rows, as they do among the nodes of a solve.
        """
        if self.mode == "inductive":
            yield from self.embed_inductively(train.features, train.rows)
            return
        rng, nodes = np.random.default_rng([self.seed_, 2]), self._nodes_of(train.hashes)
        step = max(_LEAST_ROWS_PER_NEIGHBOURHOOD, len(train) // _NEIGHBOURHOODS)
        for start in range(0, len(train), step):
            own, rows = nodes[start : start + step], train.rows[start : start + step]
            embedding = self.solution_.embedding[own.clip(min=0)].float()
            if len(others := np.flatnonzero(own < 0)):
                values = torch.cat(list(self._values(train.features, rows[others])))
                extended = self.solution_.neighbourhood(rng).embed(values, self._backend)
                embedding[others] = extended.to(embedding)
            yield embedding

    def as_hashed_in_training(self, queries: HashedRows) -> HashedRows:
        """Hash each row with the training value in constant channels, so that they move no node."""
        constant = self.constant_.to(queries.values.device)
        usual = self.node_values_.scale.centre[self.constant_]
        differs = (queries.values[:, constant] != usual.to(constant.device)).any(1).cpu().numpy()
        if not differs.any():
            return queries
        hashes, rows = queries.hashes.copy(), np.flatnonzero(differs)
        hashes[rows] = np.concatenate(
            [
                digests.row_hashes(
                    chunk.cpu()
                    .double()
                    .index_copy(1, self.constant_, usual.expand(len(chunk), -1)),
                    self.seed_,
                )
                for chunk in row_chunks(queries.values, rows)
            ]
        )
        return HashedRows(queries.values, hashes, queries.seed)

    def blocks(
        self, queries: HashedRows, distinct: np.ndarray
    ) -> Iterator[tuple[np.ndarray, partial[Block]]]:
        """Each block's places in `distinct`, and a function that solves it."""
        if self.problem_["solver"] and self.solver is None:
            raise InputError(
                "this model was fitted with its own solver, which is not stored: give "
                "restore_estimator that `solver`, or use the method ksse_inductive"
            )
        device = choose_device(self.device)
        # Resolve once, so that the choice is logged once.
        solve = self._solve(resolve_backend(self._backend, self.tol))
        solver = BlockSolver(self.solution_, solve, self.reuse_beta, device)
        blocks = self._cut(distinct) if len(distinct) else []

        def solve_block(number: int) -> Block:
            log.info("Solving block %d of %d", number + 1, len(blocks))
            members, nodes = blocks[number]
            chunks = self._values(queries.values, distinct[members])
            values = gather(chunks, (len(members), self.n_features_in_), device)
            return solver.embed(values, self.embed_values(values), nodes)

        for number, (members, _) in enumerate(blocks):
            yield members, partial(solve_block, number)

    def place(self, train: LabelledRows) -> layout.Placement:
        size = self.graph_size
        if size is None and isinstance(self.graph, Graph):
            size = self.graph.size
        classes = int(train.labels.max()) + 1
        shape = layout.plan_shape(len(train), classes, size, self.thawed_per_class)
        layout.check_shape(shape, train.features.shape[1], self.mode, choose_device(self.device))
        return layout.place_rows(train.labels, shape, self.seed_)

    def _begin_fit(self, X: Any, y: Any) -> LabelledRows:
        self.check_settings()
        rows, labels = self._training_rows(X), None
        with suppress(InputError):  # A pipeline may end in a regressor, whose y holds no classes.
            labels = np.unique(as_labels(y, len(rows), "y"), return_inverse=True)[1]
        if labels is None and self.thawed_per_class is not None:
            raise InputError(
                "thawed_per_class needs class labels in y; without them, use graph_size"
            )
        return LabelledRows.in_hash_order(
            rows, np.zeros(len(rows), int) if labels is None else labels
        )

    def _cut(self, distinct: np.ndarray) -> list[tuple[np.ndarray, torch.Tensor]]:
        """Cut the distinct queries, which are in hash order, into (members, their nodes)."""
        thawed = self.solution_.thawed
        starts = range(len(thawed), len(distinct), len(thawed))
        blocks = np.split(np.arange(len(distinct)), starts)
        return [(members, thawed[: len(members)]) for members in blocks]

    def _problem(
        self, train: LabelledRows, placement: layout.Placement, graph: Graph
    ) -> dict[str, Any]:
        """What two fits must have in common to share a solve, apart from their functions."""
        settings = self.protocol, self.tol, self.seed_, *vars(self._affinity()).values()
        return {
            "data": digests.fingerprint(train.fingerprint, placement.rows, placement.thawed),
            "settings": list(map(str, settings)),
            "graph": [digests.fingerprint(*graph.state().values()), bool(self.graph_transform)],
            "solver": self.solver is not None,
        }

    def _solve_frozen(
        self, train: LabelledRows, placement: layout.Placement, graph: Graph, timed: Stopwatch
    ) -> None:
        affinity, records = self._affinity(), {}
        with timed("place"):
            features = self._node_features(train, placement)
        if self.graph_transform is not None:
            with timed("graph"):
                graph, records["graph_transform"] = self.graph_transform(graph, features, affinity)
                layout.checked_graph(graph, len(features))
        with timed("solve"):
            self.solution_ = FrozenSolution.found(
                self._solve(self._backend)(features, graph, affinity=affinity),
                graph=graph,
                affinity=affinity,
                rows=torch.from_numpy(placement.rows),
                thawed=torch.from_numpy(placement.thawed.copy()),
                features=features,
            )
        mixed = {"mixed_channels": len(self.node_values_.mixed)}
        self.summary_ = self.solution_.summary() | mixed | records

    def _node_features(self, train: LabelledRows, placement: layout.Placement) -> torch.Tensor:
        """Sets `node_values_` and `node_hashes_` too."""
        if self.protocol == "paper":
            self.node_values_ = NodeValues.raw(train.features, train.rows)
        else:
            self.node_values_ = NodeValues.conditioned(train.features, train.rows, self.seed_)
        device, rows = choose_device(self.device), train.rows[placement.rows]
        shape = len(rows), self.n_features_in_
        features = gather_columns(self._values(train.features, rows), shape, device)
        self.node_hashes_ = train.hashes[placement.rows]
        if self.protocol != "paper" and len(repeats := placement.repeats):
            # Exact repeats of a few rows would leave the graph blind to values beyond theirs.
            rng = np.random.default_rng([self.seed_, 4])
            for nodes in np.array_split(repeats, len(repeats) // 4096 + 1):
                noise = torch.from_numpy(rng.standard_normal((len(nodes), shape[1]), np.float32))
                near = self.node_values_(train.features[rows[nodes]].to(device), noise)
                features[nodes] = near.to(features.device)
            self.node_hashes_[repeats] = b""
        return features

    def _nodes_of(self, hashes: np.ndarray) -> np.ndarray:
        return digests.positions(hashes, self.node_hashes_)

    def _values(self, features: torch.Tensor, rows: np.ndarray | None) -> Iterator[torch.Tensor]:
        device = choose_device(self.device)
        return (self.node_values_(chunk.to(device)) for chunk in row_chunks(features, rows, device))

    def _solve(self, backend: str) -> Solve:
        return partial(
            self.solver or solve_channels,
            tol=self.tol,
            backend=backend,
            distributed=self.distributed,
            seed=self.seed_,
        )

    @property
    def _backend(self) -> str:
        return choose_backend(self.backend, self.device, self.tol)

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _fitted_state(self) -> dict[str, Any]:
        transductive = self.mode == "transductive"
        return {
            "node_values": self.node_values_.state(),
            "constant": self.constant_,
            "neighbourhood": self.neighbourhood_.state(),
            "solution": self.solution_.state() if transductive else None,
            "node_hashes": digests.to_tensor(self.node_hashes_[: None if transductive else 0]),
            "problem": self.problem_,
            "summary": self.summary_,
        }

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        """Its channels were only scaled, and its queries were hashed as they came."""
        return fitted | {
            "node_values": {"scale": fitted["scale"]},
            "constant": torch.zeros(0, dtype=torch.int64),
            "node_hashes": digests.to_tensor(digests.digest_array([])),
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.node_values_ = NodeValues.from_state(fitted["node_values"])
        self.neighbourhood_ = Neighbourhood.from_state(fitted["neighbourhood"])
        self.affinity = self.neighbourhood_.affinity
        if fitted["solution"] is not None:
            self.solution_ = FrozenSolution.from_state(fitted["solution"])
        self.constant_ = fitted["constant"]
        self.node_hashes_ = digests.from_tensor(fitted["node_hashes"])
        self.problem_, self.summary_ = fitted["problem"], fitted["summary"]


def _same_function(one: Any, other: Any) -> bool:
    if isinstance(one, partial) and isinstance(other, partial):
        return (one.func, one.args, one.keywords) == (other.func, other.args, other.keywords)
    return one == other

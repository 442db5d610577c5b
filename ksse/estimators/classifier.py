"""Kohn-Sham Spectral Embedding as a scikit-learn classifier."""

import logging
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone

from ksse.affinity import Affinity, PaperAffinity
from ksse.arrays import positive_number, whole_number
from ksse.devices import choose_device
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.dense import choose_backend, full_precision, gather, gather_columns
from ksse.estimators.embedding import placement as layout
from ksse.estimators.embedding.blocks import BlockPrediction, BlockSolver
from ksse.estimators.embedding.frozen import FrozenSolution, Neighbourhood, Solve
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.linear.adamw import AdamWRecipe
from ksse.estimators.linear.head import LinearHead, encoded, fit_head
from ksse.estimators.sampling import merge_rows
from ksse.estimators.scaling import ChannelScale
from ksse.graph import Graph
from ksse.graph.general import check_graph_limits
from ksse.solver import solve_channels
from ksse.solver.backends import resolve_backend

log = logging.getLogger(__name__)

_Finished = MutableMapping[int, dict[str, Any]]  # each solved block's record, by its number
_CHOICES = {"mode": ("transductive", "inductive"), "protocol": ("default", "paper")}


class KSSEClassifier(FeatureClassifier):
    """Logistic regression on each channel's critical eigenvector.

    Args:
        mode: "transductive" solves the graph again for each block of queries. "inductive" embeds
            each query by itself, with no solve.
        protocol: "default" scales the channels and fits a converged head on every labelled row.
            "paper" uses raw features, the frozen rows alone, and the AdamW recipe.
        column_weight, graph_size, thawed_per_class: None fits them to the data.
        graph: A `Graph`, or a function of `size`, `column_weight` and `seed` that makes one.
        affinity: The paper's by default.
        penalty: The head's 1 / C. None chooses it on validation data, or on part of the training.
        recipe: Train the head by this `AdamWRecipe` instead of to convergence.
        reuse_beta: Keep the fit's temperatures for every block, and solve for the vectors only.
        tol, backend, distributed: As in `solve_channels`.
        solver: A stand-in for `solve_channels`, with its signature.
        graph_transform: Takes the graph, its training features and the affinity; returns the
            graph to use and a record in plain values, as `ksse.analysis.Surgery` does.
    """

    stored_name = "KSSEClassifier"
    scale_: ChannelScale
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
        penalty: float | None = None,
        recipe: AdamWRecipe | None = None,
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
        self.penalty = penalty
        self.recipe = recipe
        self.reuse_beta = reuse_beta
        self.tol = tol
        self.backend = backend
        self.device = device
        self.distributed = distributed
        self.solver = solver
        self.graph_transform = graph_transform
        self.random_state = random_state

    @full_precision()
    def fit(
        self, X: Any, y: Any, X_val: Any = None, y_val: Any = None, share: Self | None = None
    ) -> Self:
        """Validation data only chooses the penalty. `share` lends its solve of the same data."""
        self.check_settings()
        self.fit_seconds_: dict[str, float] = {}
        with self._timed("place"):
            train, validation = self._begin_fit(X, y, X_val, y_val)
            placement = self._place(train, self._shape(train))
            self.problem_ = self._problem(train)
        if share is None:
            self._solve_frozen(train, placement)
        elif share.problem_ == self.problem_ and hasattr(share, "solution_"):
            self.scale_, self.solution_ = share.scale_, share.solution_
            self.summary_ = share.summary()
        else:
            raise InputError("share must hold a solve of the same data, with the same settings")
        self.neighbourhood_ = self.solution_.neighbourhood(np.random.default_rng([self.seed_, 1]))
        head_rows = train[placement.frozen_rows] if self.protocol == "paper" else train
        self.training_rows_ = np.sort(head_rows.rows)
        with self._timed("head"):
            self.head_ = self._fit_head(head_rows, validation, train)
        self.fit_seconds_["head"] -= self.fit_seconds_["embed"]
        self.summary_ |= {"training_rows": len(head_rows), **self.head_.summary()}
        return self._end_fit()

    def check_settings(self) -> None:
        """Refuse what no data could make right."""
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        for name, kind in ("affinity", Affinity), ("recipe", AdamWRecipe):
            if not isinstance(value := getattr(self, name), kind | None):
                raise InputError(f"{name} must be an {kind.__name__} or None, not {value!r}")
        for name in "column_weight", "graph_size", "thawed_per_class":
            if (value := getattr(self, name)) is not None:
                whole_number(value, name)
        if self.graph_size is not None:
            check_graph_limits(self.graph_size, 0)
        if self.penalty is not None:
            positive_number(self.penalty, "penalty")
            if self.recipe is not None or self.protocol == "paper":
                raise InputError("the AdamW recipe has a weight decay, and takes no penalty")
        resolve_backend(self.backend, positive_number(self.tol, "tol"))
        choose_device(self.device)

    def training_rows(self, X: Any, y: Any) -> np.ndarray:
        """What `training_rows_` would be after `fit`: the rows to give a baseline."""
        if self.protocol != "paper":
            return np.arange(len(X))
        trial = clone(self)
        train, _ = trial._begin_fit(X, y)
        return np.sort(train.rows[trial._place(train, trial._shape(train)).frozen_rows])

    @full_precision()
    def predict_proba(self, X: Any) -> np.ndarray:
        if self.mode == "transductive":
            return self.predict_blocks(X).probabilities
        queries = self._queries(X)
        chunks = self.scale_.chunks(queries, None, choose_device(self.device))
        embedded = (self.neighbourhood_.embed(chunk, self._backend) for chunk in chunks)
        return self.head_.probabilities(embedded, len(queries))

    @full_precision()
    def predict_blocks(self, X: Any, finished: _Finished | None = None) -> BlockPrediction:
        """Transductive prediction. Blocks in `finished` are skipped, and new ones added to it."""
        queries, device = self._queries(X), choose_device(self.device)
        if self.mode != "transductive":
            raise InputError("only a transductive classifier predicts in blocks")
        if self.problem_["solver"] and self.solver is None:
            raise InputError(
                "this head was fitted with its own solver, which is not stored: give "
                "restore_estimator that `solver`, or use the method ksse_inductive"
            )
        distinct, place = merge_rows(queries, self.seed_)
        solve = self._solve(resolve_backend(self._backend, self.tol))  # or each block would log it
        solver = BlockSolver(self.solution_, solve, self.reuse_beta, device)
        probabilities = np.empty((len(queries), len(self.classes_)))
        blocks, records = self._blocks(distinct), []
        for number, (members, nodes) in enumerate(blocks):
            chunks = self.scale_.chunks(queries, distinct[members], device)
            block = gather(chunks, (len(members), self.n_features_in_), device)
            compute = partial(self._solve_block, solver, block, nodes, number, len(blocks))
            record = compute() if finished is None else self._kept(finished, number, block, compute)
            probabilities[distinct[members]] = record["probabilities"].numpy()
            records.append({name: record[name] for name in record if name != "probabilities"})
        repeats = np.flatnonzero(distinct[place] != np.arange(len(queries)))
        probabilities[repeats] = probabilities[distinct[place[repeats]]]
        return BlockPrediction(probabilities, records)

    def summary(self) -> dict[str, Any]:
        return dict(self.summary_)

    def eigenvalue_curves(self) -> dict[str, list[Any]]:
        return self.solution_.eigenvalue_curves(resolve_backend(self._backend))

    @property
    def graph_(self) -> Graph:
        return self.solution_.graph

    @property
    def node_features_(self) -> torch.Tensor:
        return self.solution_.features

    def _place(self, train: LabelledRows, shape: layout.Shape) -> layout.Placement:
        return layout.place_rows(train.labels, shape, self.seed_)

    def _blocks(self, distinct: np.ndarray) -> list[tuple[np.ndarray, torch.Tensor]]:
        """Cut the distinct queries, which are in hash order, into (members, their nodes)."""
        thawed = self.solution_.thawed
        starts = range(len(thawed), len(distinct), len(thawed))
        blocks = np.split(np.arange(len(distinct)), starts)
        return [(members, thawed[: len(members)]) for members in blocks]

    def _shape(self, train: LabelledRows) -> layout.Shape:
        size = self.graph_size
        if size is None and isinstance(self.graph, Graph):
            size = self.graph.size
        shape = layout.plan_shape(len(train), len(self.classes_), size, self.thawed_per_class)
        layout.check_shape(shape, self.n_features_in_)
        return shape

    def _problem(self, train: LabelledRows) -> dict[str, Any]:
        """What two fits must have in common to share a solve."""
        shape, affinity = self._shape(train), self.affinity or PaperAffinity()
        settings = self.protocol, self.column_weight, self.tol, self.seed_, *vars(affinity).values()
        return {
            "data": train.fingerprint,
            "settings": [*map(str, settings), shape.frozen, shape.thawed],
            "graph": [_identify(self.graph), _identify(self.graph_transform)],
            "solver": _identify(self.solver),
        }

    def _solve_frozen(self, train: LabelledRows, placement: layout.Placement) -> None:
        affinity, size = self.affinity or PaperAffinity(), len(placement.rows)
        with self._timed("graph"):
            graph = layout.build_graph(self.graph, size, self.column_weight, self.seed_)
        with self._timed("place"):
            self.scale_ = ChannelScale.identity(self.n_features_in_)
            if self.protocol != "paper":
                self.scale_ = ChannelScale.for_the_graph(train.features, train.rows)
            device = choose_device(self.device)
            chunks = self.scale_.chunks(train.features, train.rows[placement.rows], device)
            features = gather_columns(chunks, (size, self.n_features_in_), device)
        records = {}
        if self.graph_transform is not None:
            with self._timed("graph"):
                graph, records["graph_transform"] = self.graph_transform(graph, features, affinity)
                layout.checked_graph(graph, size)
        with self._timed("solve"):
            self.solution_ = FrozenSolution.found(
                self._solve(self._backend)(features, graph, affinity=affinity),
                graph=graph,
                affinity=affinity,
                rows=torch.from_numpy(placement.rows),
                thawed=torch.from_numpy(placement.thawed.copy()),
                features=features,
            )
        self.summary_ = self.solution_.summary() | records

    def _fit_head(
        self, rows: LabelledRows, validation: LabelledRows | None, train: LabelledRows
    ) -> LinearHead:
        device, classes = choose_device(self.device), len(self.classes_)
        node_of_row = np.full(len(train), -1)
        placed, first_node = np.unique(self.solution_.rows.numpy(), return_index=True)
        node_of_row[train.rows[placed]] = first_node

        def encode(labelled: LabelledRows) -> Iterator[torch.Tensor]:
            chunks = self.scale_.chunks(labelled.features, labelled.rows, device)
            with self._timed("embed"):
                if self.mode == "inductive":
                    yield from (self.neighbourhood_.embed(chunk, self._backend) for chunk in chunks)
                    return
                is_validation = labelled is validation
                nodes = np.full(len(labelled), -1) if is_validation else node_of_row[labelled.rows]
                yield from self.solution_.embed_like_nodes(chunks, nodes, self.seed_, self._backend)

        if self.recipe is None and self.protocol != "paper":
            penalty = None if self.penalty is None else float(self.penalty)
            return fit_head(encode, rows, validation, classes, penalty, device)
        recipe = self.recipe or AdamWRecipe()
        parameters = recipe.fit(*encoded(encode, rows, device), classes, device, self.seed_)
        return LinearHead(ChannelScale.identity(self.n_features_in_), parameters, None)

    def _solve_block(
        self, solver: BlockSolver, block: torch.Tensor, nodes: torch.Tensor, number: int, count: int
    ) -> dict[str, Any]:
        log.info("Solving block %d of %d", number + 1, count)
        embedding, record = solver.embed(
            block, self.neighbourhood_.embed(block, self._backend), nodes
        )
        probabilities = self.head_.probabilities([embedding], len(embedding))
        return {"probabilities": torch.from_numpy(probabilities), **record}

    def _kept(
        self,
        finished: _Finished,
        number: int,
        block: torch.Tensor,
        compute: Callable[[], dict[str, Any]],
    ) -> dict[str, Any]:
        """A record that is left from other queries, or from another fit, is computed again."""
        key = fingerprint(block.cpu().numpy(), self.head_.parameters.numpy())
        if number not in finished or (record := finished[number]).get("key") != key:
            finished[number] = record = {"key": key, **compute()}
        return record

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

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.fit_seconds_[stage] = self.fit_seconds_.get(stage, 0) + time.perf_counter() - start

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "scale": self.scale_.state(),
            "neighbourhood": self.neighbourhood_.state(),
            "solution": self.solution_.state() if self.mode == "transductive" else None,
            "head": self.head_.state(),
            "problem": self.problem_,
            "training_rows": torch.from_numpy(self.training_rows_),
            "summary": self.summary_,
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.neighbourhood_ = Neighbourhood.from_state(fitted["neighbourhood"])
        self.affinity = self.neighbourhood_.affinity
        if fitted["solution"] is not None:
            self.solution_ = FrozenSolution.from_state(fitted["solution"])
        self.head_ = LinearHead.from_state(fitted["head"])
        self.problem_, self.summary_ = fitted["problem"], fitted["summary"]
        self.training_rows_ = fitted["training_rows"].numpy()


def _identify(part: Any) -> str | None:
    """A graph by its edges and a function by its name and settings, alike in every process."""
    if isinstance(part, Graph):
        return fingerprint(part.edges().numpy())
    if isinstance(part, partial):
        keywords = {name: _identify(value) for name, value in sorted(part.keywords.items())}
        return str([_identify(part.func), *map(_identify, part.args), keywords])
    if is_dataclass(part) and not isinstance(part, type):  # its repr may hold an address
        return _identify(
            partial(type(part), **{f.name: getattr(part, f.name) for f in fields(part)})
        )
    if isinstance(part, str | int | float):
        return repr(part)
    return None if part is None else getattr(part, "__qualname__", type(part).__qualname__)

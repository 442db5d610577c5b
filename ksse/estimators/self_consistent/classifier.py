"""`SelfConsistentClassifier`: input, blocks of queries, and the blend with the probe."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch

from ksse.arrays import whole_number
from ksse.devices import choose_device
from ksse.digests import row_hashes
from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.dense import choose_backend, full_precision, gather
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.sampling import stratified_subset
from ksse.estimators.scaling import ChannelScale
from ksse.estimators.self_consistent.geometry import typical
from ksse.estimators.self_consistent.loop import GroundState, LoopSettings, self_consistent_field
from ksse.estimators.self_consistent.nodes import (
    Nodes,
    sortable_labels,
    unlabelled_class,
    without_class,
)
from ksse.estimators.self_consistent.probe import Encoded, Probe, ProbeView
from ksse.estimators.self_consistent.spins import OPERATORS
from ksse.estimators.self_consistent.trust import Trust
from ksse.solver.backends import resolve_backend

MODES = ("transductive", "inductive")
_TRIAL_ROWS = 5_000  # held-out rows, and unlabelled ones, that the trust is measured with
_INDUCTIVE_ROWS = 4_096

_Answers = tuple[np.ndarray, torch.Tensor]  # some of the queries, and their probabilities


class SelfConsistentClassifier(FeatureClassifier):
    """A Kohn-Sham loop on a nearest-neighbour graph, blended with the linear probe.

    Our extension, not the paper's method. It learns from unlabelled rows: those labelled -1,
    `X_unlabelled`, and in transductive mode the queries of each call. In inductive mode the loop
    runs once, in `fit`, and a prediction depends on no other query.

    The graph joins each row to `n_neighbours` others, along `n_components` principal axes.
    `operator` may be "laplacian", for comparison. At most `max_rows` training rows are kept as
    nodes, labelled ones first, and at most as many queries join them at a time.
    """

    stored_name = "SelfConsistentClassifier"

    def __init__(
        self,
        mode: str = "transductive",
        *,
        n_neighbours: int = 12,
        n_components: int = 256,
        operator: str = "bethe_hessian",
        max_rows: int = 100_000,
        backend: str = "auto",
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.mode = mode
        self.n_neighbours = n_neighbours
        self.n_components = n_components
        self.operator = operator
        self.max_rows = max_rows
        self.backend = backend
        self.device = device
        self.random_state = random_state

    def check_settings(self) -> None:
        """Raise for a bad setting, with no data needed."""
        for name, choices in ("mode", MODES), ("operator", OPERATORS):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        for name in "n_neighbours", "n_components", "max_rows":
            whole_number(getattr(self, name), name)
        resolve_backend(self.backend, 1e-3)
        choose_device(self.device)

    @full_precision()
    def fit(
        self, X: Any, y: Any, X_val: Any = None, y_val: Any = None, X_unlabelled: Any = None
    ) -> Self:
        """The penalty and the trust are set on `X_val`, or else on held-out labels."""
        self.check_settings()
        device = choose_device(self.device)
        train, validation = self._begin_fit(X, sortable_labels(y), X_val, y_val)
        unlabelled = []
        if (mark := unlabelled_class(self.classes_)) is not None:
            unlabelled.append(train.features)  # its labelled rows are nodes already
            train, self.classes_ = without_class(train, mark), np.delete(self.classes_, mark)
            validation = validation and without_class(validation, mark)
            if len(self.classes_) < 2:
                raise InputError("y holds one class besides -1; a classifier needs at least two")
        if X_unlabelled is not None and np.shape(X_unlabelled)[:1] != (0,):
            unlabelled.append(self._features(X_unlabelled, "X_unlabelled"))

        # One unit for all channels: their relative sizes tell the graph which ones matter.
        standard = ChannelScale.of_rows(train.features, train.rows)
        unit = typical(standard.factor)
        self.scale_ = ChannelScale(standard.centre, torch.full_like(standard.factor, unit))
        nodes = Nodes.of_labelled(train, self.scale_, self.seed_, self.max_rows)
        for features in unlabelled:
            nodes = nodes.with_unlabelled(features, self.scale_, self.seed_, self.max_rows)

        train, kept = (train, len(train)) if validation else train.with_held_out_last()
        held = validation or train[kept:]
        view = ProbeView.of_channels(standard.factor / unit, len(train))

        def encode(part: LabelledRows) -> Encoded:
            chunks = map(view, self.scale_.chunks(part.features, part.rows, device))
            shape = len(part), self.n_features_in_ + 1
            return gather(chunks, shape, device), torch.from_numpy(part.labels)

        self.probe_, trial_probe = Probe.fit(
            view, encode(train), kept, encode(held) if held else None, device
        )
        if held:
            self.trust_ = self._trial(train[:kept], held, nodes, trial_probe)
        else:
            self.trust_ = Trust.untested(self.probe_.logits(nodes.rows[: len(nodes.labels)]))

        self.n_labelled_ = len(nodes.labels)
        self.n_unlabelled_ = len(nodes.rows) - self.n_labelled_
        self.graph_: Nodes | GroundState = nodes
        if self.mode == "inductive":
            # No later query can give meaning to a channel in which all nodes agree.
            self.scale_.factor[nodes.rows.amax(0) == nodes.rows.amin(0)] = 0
            self.graph_ = self_consistent_field(
                nodes.rows.to(device), nodes.labels, self._settings()
            )
        return self._end_fit()

    @full_precision()
    def predict_proba(self, X: Any) -> np.ndarray:
        queries = self._queries(X)
        hashes, distinct, place = np.unique(
            row_hashes(queries, self.seed_), return_index=True, return_inverse=True
        )
        if isinstance(self.graph_, Nodes):
            blocks = self._transduce(self.graph_, queries, distinct, hashes)
        else:
            blocks = self._induce(self.graph_, queries, distinct)
        result = np.empty((len(distinct), len(self.classes_)))
        for which, probabilities in blocks:
            result[which] = probabilities.cpu().numpy()
        return result[place]

    def summary(self) -> dict[str, Any]:
        return {
            "trust": self.trust_.share,
            "penalty": self.probe_.penalty,
            "labelled_nodes": self.n_labelled_,
            "unlabelled_nodes": self.n_unlabelled_,
        }

    def _settings(self) -> LoopSettings:
        backend = choose_backend(self.backend, self.device)
        return LoopSettings(
            len(self.classes_), self.n_neighbours, self.n_components, self.operator, backend
        )

    def _trial(self, train: LabelledRows, held: LabelledRows, nodes: Nodes, probe: Probe) -> Trust:
        """Let the loop and the probe each classify `held`, having learned from `train`."""
        device, held = choose_device(self.device), held[stratified_subset(held.labels, _TRIAL_ROWS)]
        trial = Nodes.of_labelled(train, self.scale_, self.seed_, self.max_rows)
        extra = nodes.rows[len(nodes.labels) :][:_TRIAL_ROWS]
        chunks = [extra, *self.scale_.chunks(held.features, held.rows, device)]
        rows = trial.followed_by(chunks, len(extra) + len(held), device)
        logits = probe.logits(rows[-len(held) :])
        scores = self_consistent_field(rows, trial.labels, self._settings()).scores()[-len(held) :]
        ratio = (len(extra) + len(held)) / len(trial.labels)
        return Trust.measure(scores.cpu(), logits.cpu(), torch.from_numpy(held.labels), ratio)

    def _transduce(
        self, nodes: Nodes, queries: torch.Tensor, distinct: np.ndarray, hashes: np.ndarray
    ) -> Iterator[_Answers]:
        """A query that is a node already is read off that node, and does not become its twin."""
        device, node = choose_device(self.device), nodes.find(hashes)
        answered, new = np.flatnonzero(node >= 0), np.flatnonzero(node < 0)
        for block in np.array_split(new, max(1, math.ceil(len(new) / self.max_rows))):
            chunks = self.scale_.chunks(queries, distinct[block], device)
            rows = nodes.followed_by(chunks, len(block), device)
            node[block] = len(nodes.rows) + np.arange(len(block))
            which, answered = np.concatenate([answered, block]), answered[:0]
            asked = torch.from_numpy(node[which]).to(device)
            logits = self.probe_.logits(rows)[asked]
            ground = self_consistent_field(rows, nodes.labels, self._settings())
            counts = self.n_labelled_, self.n_unlabelled_ + len(block)
            blend = self.trust_.probabilities(ground.scores()[asked], logits, *counts)
            yield which, self.trust_.following_skew(blend, logits, nodes.labels, ground.skewed)

    def _induce(
        self, ground: GroundState, queries: torch.Tensor, distinct: np.ndarray
    ) -> Iterator[_Answers]:
        """In float64, so that rounding ties no row's result to the rows beside it."""
        device = choose_device(self.device)
        ground = replace(
            ground,
            directions=ground.directions.to(device, torch.float64),
            magnetisation=ground.magnetisation.to(device),
        )
        for start in range(0, len(distinct), _INDUCTIVE_ROWS):
            which = np.arange(start, min(start + _INDUCTIVE_ROWS, len(distinct)))
            chunks = self.scale_.chunks(queries, distinct[which], device)
            rows = gather(chunks, (len(which), queries.shape[1]), device).to(device, torch.float64)
            logits = self.probe_.logits(rows)
            scores = ground.extend(rows, self._settings())
            counts = self.n_labelled_, self.n_unlabelled_
            yield which, self.trust_.probabilities(scores, logits, *counts)

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "scale": self.scale_.state(),
            "probe": self.probe_.state(),
            "trust": asdict(self.trust_),
            "counts": [self.n_labelled_, self.n_unlabelled_],
            "nodes" if isinstance(self.graph_, Nodes) else "ground": self.graph_.state(),
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.probe_, self.trust_ = Probe.from_state(fitted["probe"]), Trust(**fitted["trust"])
        self.n_labelled_, self.n_unlabelled_ = fitted["counts"]
        if "nodes" in fitted:
            self.graph_ = Nodes.from_state(fitted["nodes"])
        else:
            self.graph_ = GroundState.from_state(fitted["ground"])

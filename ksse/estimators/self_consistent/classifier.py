"""`SelfConsistentClassifier`: input, blocks of queries, and the blend with the probe."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad

from ksse.arrays import row_chunks, whole_number
from ksse.devices import choose_device, free_gpu_memory
from ksse.errors import InputError
from ksse.estimators.base import ClassWeight, FeatureClassifier
from ksse.estimators.dense import choose_backend, gather, on_its_device
from ksse.estimators.labelled import HashedRows, LabelledRows
from ksse.estimators.linear.head import LinearHead, fit_head, given_choice
from ksse.estimators.linear.inputs import HeadInput
from ksse.estimators.linear.search import Choice, Sample, choose
from ksse.estimators.sampling import merge_hashes, stratified_subset
from ksse.estimators.scaling import ChannelScale
from ksse.estimators.self_consistent.blend import Blend
from ksse.estimators.self_consistent.company import FEWEST_QUERIES, crowding, transductive_share
from ksse.estimators.self_consistent.geometry import typical
from ksse.estimators.self_consistent.loop import (
    GroundState,
    LoopSettings,
    self_consistent_field,
    working_memory,
)
from ksse.estimators.self_consistent.nodes import (
    Nodes,
    sortable_labels,
    unlabelled_class,
    without_class,
)
from ksse.estimators.self_consistent.spins import OPERATORS
from ksse.solver.backends import resolve_backend

MODES = ("transductive", "inductive")
_TRIAL_ROWS = 5_000  # held-out rows, and unlabelled ones, that the blend is weighted on
_INDUCTIVE_ROWS = 4_096

_Answers = tuple[np.ndarray, torch.Tensor]  # some of the queries, and their probabilities

log = logging.getLogger(__name__)


class SelfConsistentClassifier(FeatureClassifier):
    """A Kohn-Sham loop on a nearest-neighbour graph, blended with the linear probe.

    Our extension, not the paper's method. It learns from unlabelled rows: those labelled -1,
    `X_unlabelled`, and in transductive mode the queries of each call. In inductive mode the loop
    runs once, in `fit`, and a prediction depends on no other query. A transductive call falls back
    on that answer if its queries are very few, of one class, or mostly of unknown classes.

    The graph joins each row to `n_neighbours` others, along `n_components` principal axes.
    `operator` may be "laplacian", for comparison. At most `max_rows` training rows are kept as
    nodes, labelled ones first, and at most as many queries join them at a time. `class_weight`
    multiplies the classes' probabilities.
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
        class_weight: ClassWeight = None,
        backend: str = "auto",
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.mode = mode
        self.n_neighbours = n_neighbours
        self.n_components = n_components
        self.operator = operator
        self.max_rows = max_rows
        self.class_weight = class_weight
        self.backend = backend
        self.device = device
        self.random_state = random_state

    def check_settings(self) -> None:
        """Raise for a bad setting, with no data needed."""
        self._check_choice("mode", MODES)
        self._check_choice("operator", OPERATORS)
        for name in "n_neighbours", "n_components", "max_rows":
            whole_number(getattr(self, name), name)
        resolve_backend(self.backend, 1e-3)
        choose_device(self.device)

    @on_its_device
    def fit(
        self,
        X: Any,
        y: Any,
        X_val: Any = None,
        y_val: Any = None,
        X_unlabelled: Any = None,
        tuned: Mapping[str, Any] | None = None,
    ) -> Self:
        """The probe's settings and the blend are chosen on `X_val`, or else on held-out labels.

        `tuned` is the summary of an earlier fit, whose probe settings are then kept.
        """
        self.check_settings()
        train, validation = self._begin_fit(X, sortable_labels(y), X_val, y_val)
        unlabelled = []
        if (mark := unlabelled_class(self.classes_)) is not None:
            # All of X, because its labelled rows will be found among the nodes.
            unlabelled.append((train.features, train.hashes[np.argsort(train.rows)]))
            train, self.classes_ = without_class(train, mark), np.delete(self.classes_, mark)
            validation = validation and without_class(validation, mark)
            if len(self.classes_) < 2:
                raise InputError("y holds one class besides -1; a classifier needs at least two")
        if X_unlabelled is not None and _has_rows(X_unlabelled):
            extra = self._hashed(X_unlabelled, "X_unlabelled")
            unlabelled.append((extra.values, extra.hashes))
        self.class_weights_ = self._class_weights(self.class_weight, train.labels)

        # All channels share one unit, because their relative sizes show which ones matter.
        standard = ChannelScale.of_rows(train.features, train.rows)
        unit = typical(standard.factor)
        self.scale_ = ChannelScale(standard.centre, torch.full_like(standard.factor, unit))
        nodes = Nodes.of_labelled(train, self.scale_, self.max_rows)
        for features, hashes in unlabelled:
            nodes = nodes.with_unlabelled(features, hashes, self.scale_, self.max_rows)
        self.n_labelled_ = len(nodes.labels)
        self.n_unlabelled_ = len(nodes.rows) - self.n_labelled_
        self.is_version_1_ = False

        varying = ChannelScale(standard.centre, self.scale_.factor * (standard.factor > 0))
        self._fit_probe_and_blend(train, validation, nodes, varying, given_choice(None, tuned))
        self.graph_: Nodes | GroundState = nodes
        self._fallback: list[tuple[ChannelScale, GroundState]] = []
        if self.mode == "inductive":
            self.scale_, self.graph_ = self._inductive_state(nodes)
        return self._end_fit()

    @on_its_device
    def predict_proba(self, X: Any) -> np.ndarray:
        queries = self._hashed_queries(X)
        distinct, place = merge_hashes(queries.hashes)
        result = np.zeros((len(distinct), len(self.classes_)))
        if isinstance(self.graph_, Nodes):
            answers = self._transduce(
                self.graph_, queries.values, distinct, queries.hashes[distinct]
            )
        else:
            answers = self._induce(self.scale_, self.graph_, queries.values, distinct)
        for which, probabilities in answers:
            result[which] += probabilities.cpu().numpy()
        if self.class_weights_ is not None:
            # Weighted training tends to this limit: each class's probability times its weight.
            result = (result + 1e-300) * self.class_weights_.numpy()
            result /= result.sum(1, keepdims=True)
        return result[place]

    def summary(self) -> dict[str, Any]:
        return {
            "trust": self.blend_.share,
            **self.probe_.summary(),
            "labelled_nodes": self.n_labelled_,
            "unlabelled_nodes": self.n_unlabelled_,
        }

    def _settings(self, device: torch.device) -> LoopSettings:
        backend = choose_backend(self.backend, str(device))
        sizes = len(self.classes_), self.n_neighbours, self.n_components
        return LoopSettings(*sizes, self.operator, backend, exact=self.is_version_1_)

    def _loop_device(self, rows: int) -> torch.device:
        """The chosen device, or the CPU if the loop on this many rows would not fit there."""
        device = choose_device(self.device)
        needed = working_memory(rows, self.n_features_in_, self._settings(device))
        if device.type == "cuda" and needed > free_gpu_memory(device):
            log.warning(
                "The self-consistent loop runs on the CPU: %d rows need %.1f GB, more than is free "
                "on %s. A lower max_rows needs less.",
                *(rows, needed / 1e9, device),
            )
            return torch.device("cpu")
        return device

    def _run_loop(self, rows: torch.Tensor, labels: torch.Tensor) -> GroundState:
        return self_consistent_field(rows, labels, self._settings(rows.device))

    def _fit_probe_and_blend(
        self,
        train: LabelledRows,
        validation: LabelledRows | None,
        nodes: Nodes,
        units: ChannelScale,
        choice: Choice | None,
    ) -> None:
        """The blend is weighted by how the loop and a probe classify rows new to both."""
        device = choose_device(self.device)

        def sample(part: LabelledRows) -> Sample:
            chunks = units.chunks(part.features, part.rows, device)
            return Sample(gather(chunks, (len(part), self.n_features_in_), device), part.labels)

        train, kept = (train, len(train)) if validation else train.with_held_out_last()
        held = validation or train[kept:]
        choice = choice or choose(
            sample(train[:kept]), sample(held) if held else None, units, device
        )
        self.probe_ = probe = fit_head(sample(train), None, units, choice, device)
        if not held:
            self.blend_ = Blend.untested(_logits(probe, nodes.rows[: len(nodes.labels)]))
            return
        if kept < len(train):
            probe = fit_head(sample(train[:kept]), None, units, choice, device)

        held = held[stratified_subset(held.labels, _TRIAL_ROWS)]
        trial = Nodes.of_labelled(train[:kept], self.scale_, self.max_rows)
        extra = nodes.rows[len(nodes.labels) :][:_TRIAL_ROWS]
        device = self._loop_device(len(trial.rows) + len(extra) + len(held))
        chunks = [extra, *self.scale_.chunks(held.features, held.rows, device)]
        rows = trial.followed_by(chunks, len(extra) + len(held), device)
        logits = _logits(probe, rows[-len(held) :])
        scores = self._run_loop(rows, trial.labels).scores()[-len(held) :]
        ratio = (len(extra) + len(held)) / len(trial.labels)
        self.blend_ = Blend.measure(
            scores.cpu(), logits.cpu(), torch.from_numpy(held.labels), ratio
        )

    def _inductive_state(self, nodes: Nodes) -> tuple[ChannelScale, GroundState]:
        """A scale that drops the channels constant over the nodes, and the loop on them alone."""
        varies = nodes.rows.amax(0) > nodes.rows.amin(0)
        rows = nodes.followed_by([], 0, self._loop_device(len(nodes.rows)))
        scale = replace(self.scale_, factor=self.scale_.factor * varies.cpu())
        return scale, self._run_loop(rows, nodes.labels)

    def _transduce(
        self, nodes: Nodes, queries: torch.Tensor, distinct: np.ndarray, hashes: np.ndarray
    ) -> Iterator[_Answers]:
        """A query that is a node already is read off that node, and is not added a second time."""
        node = nodes.find(hashes)
        answered, new = np.flatnonzero(node >= 0), np.flatnonzero(node < 0)
        for block in np.array_split(new, max(1, math.ceil(len(new) / self.max_rows))):
            node[block] = len(nodes.rows) + np.arange(len(block))
            which, answered = np.concatenate([answered, block]), answered[:0]
            share = 0.0
            if self.is_version_1_ or len(which) >= FEWEST_QUERIES:
                answers, share = self._join_nodes(nodes, queries, distinct[block], node[which])
                yield which, answers.mul_(share)
            if share < 1:
                if not self._fallback:  # computed on first need, because most calls have none
                    self._fallback.append(self._inductive_state(nodes))
                for part, answers in self._induce(*self._fallback[0], queries, distinct[which]):
                    yield which[part], answers.mul_(1 - share)

    def _join_nodes(
        self, nodes: Nodes, queries: torch.Tensor, new: np.ndarray, asked: np.ndarray
    ) -> tuple[torch.Tensor, float]:
        """Run the loop on the nodes followed by `queries[new]`.

        Returns the probabilities of the rows `asked`, and their weight beside the inductive ones.
        """
        device, fitted = self._loop_device(len(nodes.rows) + len(new)), len(nodes.rows)
        rows = nodes.followed_by(self.scale_.chunks(queries, new, device), len(new), device)
        logits = torch.cat([_logits(self.probe_, chunk).cpu() for chunk in row_chunks(rows, asked)])
        is_checked = len(new) >= FEWEST_QUERIES and not self.is_version_1_
        crowded = crowding(rows[:fitted], rows[fitted:]) if is_checked else 0.0
        ground = self._run_loop(rows, nodes.labels)
        scores, skewed = ground.scores()[torch.from_numpy(asked)], ground.skewed
        del rows, ground

        logits, counts = logits.to(device), (self.n_labelled_, self.n_unlabelled_ + len(new))
        answers = self.blend_.probabilities(scores, logits, *counts)
        answers = self.blend_.with_estimated_prior(answers, logits, nodes.labels, skewed)
        return answers, transductive_share(crowded, answers[-len(new) :], logits[-len(new) :])

    def _induce(
        self, scale: ChannelScale, ground: GroundState, queries: torch.Tensor, distinct: np.ndarray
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
            chunks = scale.chunks(queries, distinct[which], device)
            rows = gather(chunks, (len(which), queries.shape[1]), device).to(device, torch.float64)
            logits = _logits(self.probe_, rows)
            scores = ground.extend(rows, self._settings(device))
            counts = self.n_labelled_, self.n_unlabelled_
            yield which, self.blend_.probabilities(scores, logits, *counts)

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "scale": self.scale_.state(),
            "probe": self.probe_.state(),
            "trust": asdict(self.blend_),
            "counts": [self.n_labelled_, self.n_unlabelled_],
            "class_weights": self.class_weights_,
            "is_version_1": self.is_version_1_,
            "nodes" if isinstance(self.graph_, Nodes) else "ground": self.graph_.state(),
        }

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        """Its probe took rows of one length, after one more coordinate of constant height.

        It keeps its predictions, so it skips the approximate search and the check of company.
        """
        probe, view = fitted["probe"], fitted["probe"]["view"]
        factor = pad(view["factor"].double(), (0, 1), value=view["height"])
        length = torch.full_like(factor, (len(factor) - 1) ** 0.5)
        inputs = HeadInput(ChannelScale(0 * factor, length), ChannelScale(0 * factor, factor))
        head = LinearHead(inputs, probe["parameters"], probe["penalty"])
        return fitted | {"probe": head.state(), "class_weights": None, "is_version_1": True}

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.scale_ = ChannelScale(**fitted["scale"])
        self.probe_, self.blend_ = LinearHead.from_state(fitted["probe"]), Blend(**fitted["trust"])
        self.n_labelled_, self.n_unlabelled_ = fitted["counts"]
        self.class_weights_, self.is_version_1_ = fitted["class_weights"], fitted["is_version_1"]
        self._fallback = []
        if "nodes" in fitted:
            self.graph_ = Nodes.from_state(fitted["nodes"])
        else:
            self.graph_ = GroundState.from_state(fitted["ground"])


def _has_rows(X: Any) -> bool:
    return len(X) > 0 if isinstance(X, HashedRows) else np.shape(X)[:1] != (0,)


def _logits(probe: LinearHead, rows: torch.Tensor) -> torch.Tensor:
    """In the rows' precision. A probe of version 1 has one more input, which is always 1."""
    missing = probe.parameters.shape[1] - 1 - rows.shape[1]
    return probe.logits(pad(rows, (0, missing), value=1) if missing else rows).to(rows.dtype)

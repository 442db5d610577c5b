"""What the audit measures for one seed. Each piece is a stage, so a kill loses little."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ksse.affinity import PaperAffinity
from ksse.analysis import (
    ChannelWeights,
    Surgery,
    dobrushin_number,
    girth,
    loop_error_by_length,
    tanner_graph,
)
from ksse.analysis.weights import varying_channels
from ksse.audit.design import PAPER_SIZE, AuditGrid, Cell
from ksse.audit.leaks import OneGraph, hits_in_balanced_blocks, short_shifts
from ksse.estimators.baselines import LinearProbe, WeightedKNN
from ksse.estimators.classifier import KSSEClassifier
from ksse.features.sets import FeatureSets, Split
from ksse.graph import QCGraph, qc_graph
from ksse.runs.progress import muted
from ksse.runs.run import Run, Stored
from ksse.solver import ChannelSolution, Status, solve_channels
from ksse.solver.fft import FFTSolver

CLIP = 0.25  # a clip so tight that most couplings sit on it
LONGEST_CYCLE = 5
PAPER_RESIDUAL = 1e-6
_SAMPLED_CHANNELS = 4
_FFT_SAMPLED_CHANNELS = 64
_SHORT_SHIFT_ROUNDS = 12  # such a graph has almost no gap; the table says how many converged

log = logging.getLogger(__name__)


@dataclass
class Trial:
    """`hits` are whether each test row was classified correctly."""

    sets: FeatureSets
    grid: AuditGrid
    fft: FFTSolver
    surgery: Surgery
    seed: int
    device: str
    backend: str

    def measure(self, run: Run) -> dict[str, Stored]:
        grid = self.grid
        pieces: dict[str, Callable[[], Stored]] = {
            "default": self._default_protocol,
            **{cell.name: partial(self._cell, cell) for cell in grid.cells},
            "surgery": self._surgery,
            "girth": self._girth,
        }
        on_one_graph: dict[str, Callable[[], Stored]] = {
            "exact": partial(self._one_graph_run, "exact", sorted_by_class=False),
            "fft": partial(self._one_graph_run, "fft", sorted_by_class=False),
            "fft_at_exact_beta": self._fft_at_exact_beta,
            "exact_at_the_papers_tolerance": self._exact_at_the_papers_tolerance,
            "short": partial(self._one_graph_run, "short", sorted_by_class=False),
            "sorted": partial(self._one_graph_run, "exact", sorted_by_class=True),
            "sorted_short": partial(self._one_graph_run, "short", sorted_by_class=True),
            "sorted_fft": partial(self._one_graph_run, "fft", sorted_by_class=True),
        }
        # A leak and its control must have the same channels, in a resumed audit too.
        sampled, measured = self.sampled_channel_count, {}
        for name, compute in (pieces | on_one_graph).items():
            suffix = f"-{sampled}-channels" if sampled and name in on_one_graph else ""
            log.info("Seed %d: %s", self.seed, name)
            with muted(logging.WARNING):  # The table says what the FFT solver would warn of.
                measured[name] = run.stage(f"seed-{self.seed}.{name}{suffix}", compute)
        return measured

    @property
    def sampled_channel_count(self) -> int | None:
        """How many channels the FFT and sorting rows use, unless that is all of them."""
        count = self._one_graph.features.shape[1]
        return count if count < self.sets.labelled.features.shape[1] else None

    def _ksse(self, mode: str = "transductive", **settings: Any) -> KSSEClassifier:
        return KSSEClassifier(
            mode, backend=self.backend, device=self.device, random_state=self.seed, **settings
        )

    def _paper_ksse(self, cell: Cell, **settings: Any) -> KSSEClassifier:
        classifier = self._ksse(
            protocol="paper",
            column_weight=cell.column_weight,
            graph_size=cell.nodes_per_class * len(self.sets.train.labels.unique()),
            thawed_per_class=cell.thawed_per_class,
            **settings,
        )
        return classifier.fit(self.sets.train.features, self.sets.train.labels)

    def _tuned(self, estimator: Any, rows: Any = slice(None), **options: Any) -> Any:
        train, val = self.sets.train[rows], self.sets.val
        if len(val) and self.sets.label_budget is None:
            options |= {"X_val": val.features, "y_val": val.labels}
        return estimator.fit(train.features, train.labels, **options)

    def _baselines(self, rows: Any = slice(None)) -> Stored:
        settings: dict[str, Any] = {"device": self.device, "random_state": self.seed}
        return {
            name: _hits(self._tuned(kind(**settings), rows), self.sets.test)
            for name, kind in (("probe", LinearProbe), ("knn", WeightedKNN))
        }

    def _default_protocol(self) -> Stored:
        transductive, test = self._tuned(self._ksse()), self.sets.test
        return {
            "hits": _hits(transductive, test),
            "inductive": _hits(self._tuned(self._ksse("inductive"), share=transductive), test),
            "balanced": hits_in_balanced_blocks(transductive, test, self.seed),
            **self._baselines(),
        }

    def _cell(self, cell: Cell) -> Stored:
        classifier, val, test = self._paper_ksse(cell), self.sets.val, self.sets.test
        blocks = classifier.predict_blocks(test.features)
        predicted = classifier.classes_[blocks.probabilities.argmax(axis=1)]
        measured = {
            "hits": torch.from_numpy(predicted) == test.labels,
            "validation": _hits(classifier, val).double().mean().item() if len(val) else None,
        }
        if cell in (self.grid.best, self.grid.smallest):
            measured |= self._baselines(classifier.training_rows_)
        if cell == self.grid.best:
            measured |= self._physics(classifier) | blocks.summary()
        return measured

    def _physics(self, classifier: KSSEClassifier) -> Stored:
        graph, features = classifier.graph_, classifier.node_features_
        channels = varying_channels(features, self.seed)[:_SAMPLED_CHANNELS]
        weights = ChannelWeights.at_crossing(features, graph, channels=channels)
        clipped = ChannelWeights.at_crossing(features, graph, PaperAffinity(clip=CLIP), channels)
        terms = loop_error_by_length(graph, weights, LONGEST_CYCLE, seed=self.seed)
        beta = classifier.solution_.beta[classifier.solution_.converged]

        def least_dobrushin(chosen: ChannelWeights) -> float:
            indices = range(len(chosen.channels))
            return min(dobrushin_number(graph, chosen.on_edges(graph, k)) for k in indices)

        return {
            "size": graph.size,
            "tanner_girth": girth(tanner_graph(graph)),
            "beta_spread": float(beta.std(correction=0) / beta.mean()),
            "dobrushin": least_dobrushin(weights),
            "dobrushin_clipped": least_dobrushin(clipped),
            "loop_error": float(np.abs(sum(terms.values())).max()),
        }

    def _surgery(self) -> Stored:
        classifier = self._paper_ksse(self.grid.sparsest, graph_transform=self.surgery)
        moves = classifier.summary()["graph_transform"]["moves"]
        return {"hits": _hits(classifier, self.sets.test), "moves": moves}

    def _girth(self) -> Stored:
        graph = qc_graph(PAPER_SIZE, self.grid.best.column_weight, self.seed)
        return {"tanner": girth(tanner_graph(graph)), "interaction": girth(graph)}

    @cached_property
    def _one_graph(self) -> OneGraph:
        return OneGraph.of(self.sets, self.seed, self.device)

    @cached_property
    def _long_shifts(self) -> QCGraph:
        size = len(self._one_graph.labels)
        return qc_graph(size, min(self.grid.best.column_weight, (size - 1) // 2), self.seed)

    def _one_graph_run(self, kind: str, sorted_by_class: bool) -> Stored:
        graph, solve = self._long_shifts, self.fft if kind == "fft" else self._solve
        if kind == "short":
            graph = short_shifts(graph.size, graph.column_weight)
            solve = partial(solve, max_rounds=_SHORT_SHIFT_ROUNDS, strict=False)
        hits, solution = self._one_graph.classify(graph, solve, sorted_by_class=sorted_by_class)
        return {"hits": hits, **_quality(solution)}

    def _fft_at_exact_beta(self) -> Stored:
        """The kindest reading of the algorithm: it is told the true beta."""
        features, graph = self._sampled_channels(_FFT_SAMPLED_CHANNELS), self._long_shifts
        return _quality(self.fft(features, graph, beta=self._solve(features, graph).beta))

    def _exact_at_the_papers_tolerance(self) -> Stored:
        """Shows that the residual which the FFT solver is judged by can be reached."""
        features, graph = self._sampled_channels(_SAMPLED_CHANNELS), self._long_shifts
        return _quality(self._solve(features, graph, tol=PAPER_RESIDUAL, backend="torch"))

    def _sampled_channels(self, count: int) -> torch.Tensor:
        features = self._one_graph.features
        features = features[:, varying_channels(features, self.seed)[:count]]
        return features[self._one_graph.placement(sorted_by_class=False)]

    @property
    def _solve(self) -> Callable[..., ChannelSolution]:
        return partial(solve_channels, backend=self.backend, seed=self.seed)


def _quality(solution: ChannelSolution) -> Stored:
    varying = torch.tensor([status != Status.CONSTANT for status in solution.status])
    residual, eigenvalue = solution.residual[varying], solution.eigenvalue[varying]
    return {
        "converged": solution.status.count(Status.CONVERGED) / len(residual),
        # ||L v - lambda v|| is kinder than ||L v||: it asks only that v be an eigenvector.
        "residual": float((residual**2 - eigenvalue**2).clamp_min(0).sqrt().median()),
    }


def _hits(estimator: Any, split: Split) -> torch.Tensor:
    return torch.from_numpy(estimator.predict(split.features)) == split.labels

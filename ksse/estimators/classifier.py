"""Kohn-Sham Spectral Embedding with a linear head, as a scikit-learn classifier."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone

from ksse.affinity import Affinity
from ksse.arrays import positive_number
from ksse.devices import choose_device
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.estimators.base import ClassWeight, FeatureClassifier
from ksse.estimators.dense import gather, on_its_device
from ksse.estimators.embedding.blocks import Block, BlockPrediction
from ksse.estimators.embedding.channels import Readout
from ksse.estimators.embedding.frozen import FrozenSolution, Solve
from ksse.estimators.embedding.placement import GraphFamily, GraphTransform
from ksse.estimators.embedding.settings import EmbeddingSettings
from ksse.estimators.embedding.transformer import KSSEEmbedding
from ksse.estimators.labelled import LabelledRows
from ksse.estimators.linear.adamw import AdamWRecipe
from ksse.estimators.linear.head import LinearHead, fit_head, given_choice
from ksse.estimators.linear.inputs import HeadInput
from ksse.estimators.linear.search import Sample
from ksse.estimators.sampling import merge_hashes
from ksse.estimators.scaling import ChannelScale
from ksse.estimators.timing import Stopwatch
from ksse.graph import Graph

_Finished = MutableMapping[int, dict[str, Any]]  # each solved block's record, by its number


class KSSEClassifier(FeatureClassifier, EmbeddingSettings):
    """A `KSSEEmbedding`, which becomes `embedding_`, and logistic regression on it.

    Under the default protocol the head learns from every labelled row, to convergence, and reads
    each eigenvector in the units of its channel. Under "paper" it learns from the frozen rows
    alone, by the AdamW recipe.

    Args:
        penalty: The head's 1 / C, on standardised input. None chooses it, and the input's scaling.
        recipe: Train the head by this `AdamWRecipe` instead of to convergence.
        class_weight: As in scikit-learn: "balanced", or a weight for each class.

    The other arguments are the embedding's.
    """

    stored_name = "KSSEClassifier"
    embedding_: KSSEEmbedding
    readout_: Readout | None
    head_: LinearHead
    head_problem_: str | None

    def __init__(
        self,
        mode: str = "transductive",
        *,
        protocol: str = "default",
        column_weight: int | None = None,
        graph_size: int | None = None,
        thawed_per_class: int | None = None,
        graph: Graph | GraphFamily | None = None,
        affinity: Affinity | None = None,
        penalty: float | None = None,
        recipe: AdamWRecipe | None = None,
        class_weight: ClassWeight = None,
        reuse_beta: bool = False,
        tol: float = 1e-4,
        backend: str = "auto",
        device: str = "auto",
        distributed: bool = False,
        solver: Solve | None = None,
        graph_transform: GraphTransform | None = None,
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
        self.class_weight = class_weight
        self.reuse_beta = reuse_beta
        self.tol = tol
        self.backend = backend
        self.device = device
        self.distributed = distributed
        self.solver = solver
        self.graph_transform = graph_transform
        self.random_state = random_state

    @on_its_device
    def fit(
        self,
        X: Any,
        y: Any,
        X_val: Any = None,
        y_val: Any = None,
        share: Self | None = None,
        tuned: Mapping[str, Any] | None = None,
    ) -> Self:
        """Validation data only choose the head's settings, unless `tuned` holds them.

        `share` lends its solve of the same data. `tuned` is the summary of an earlier fit.
        """
        self.check_settings()
        timed = Stopwatch(choose_device(self.device), {"embed": 0.0, "head": 0.0})
        with timed("place"):
            train, validation = self._begin_fit(X, y, X_val, y_val)
        self.embedding_ = self._new_embedding().fit_rows(train, share and share.embedding_)
        if self.protocol == "paper":
            train = train[self.embedding_.frozen_rows_]
        self.training_rows_ = np.sort(train.rows)
        self._fit_head(train, validation, share, tuned, timed)
        stages = self.embedding_.fit_seconds_
        self.fit_seconds_ = stages | {k: v + stages.get(k, 0) for k, v in timed.seconds.items()}
        return self._end_fit()

    def check_settings(self) -> None:
        super().check_settings()
        if not isinstance(self.recipe, AdamWRecipe | None):
            raise InputError(f"recipe must be an AdamWRecipe or None, not {self.recipe!r}")
        if self.penalty is not None:
            positive_number(self.penalty, "penalty")
            if self.recipe is not None or self.protocol == "paper":
                raise InputError("the AdamW recipe has a weight decay, and takes no penalty")

    def training_rows(self, X: Any, y: Any) -> np.ndarray:
        """What `training_rows_` would be after `fit`: the rows to give a baseline."""
        if self.protocol != "paper":
            return np.arange(len(X))
        trial = clone(self)
        train, _ = trial._begin_fit(X, y)
        return np.sort(train.rows[trial._new_embedding().place(train).frozen_rows])

    @on_its_device
    def predict_proba(self, X: Any) -> np.ndarray:
        if self.mode == "transductive":
            return self.predict_blocks(X).probabilities
        queries = self._queries(X)
        return self.head_.probabilities(self._read_inductively(queries), len(queries))

    @on_its_device
    def predict_blocks(self, X: Any, finished: _Finished | None = None) -> BlockPrediction:
        """Transductive prediction. Blocks in `finished` are skipped, and new ones added to it."""
        queries = self._hashed_queries(X)
        if self.mode != "transductive":
            raise InputError("only a transductive classifier predicts in blocks")
        queries = self._embedding.as_hashed_in_training(queries)
        distinct, place = merge_hashes(queries.hashes)
        probabilities, records = np.empty((len(queries), len(self.classes_))), []
        for number, (members, solve) in enumerate(self._embedding.blocks(queries, distinct)):
            # A record that is left from other queries, or from another fit, is computed again.
            key = fingerprint(queries.hashes[distinct[members]], self.head_.parameters)
            record = finished[number] if finished is not None and number in finished else {}
            if record.get("key") != key:
                record = {"key": key, **self._classify(solve())}
                if finished is not None:
                    finished[number] = record
            probabilities[distinct[members]] = record["probabilities"].numpy()
            records.append({name: record[name] for name in record if name != "probabilities"})
        repeats = np.flatnonzero(distinct[place] != np.arange(len(queries)))
        probabilities[repeats] = probabilities[distinct[place[repeats]]]
        return BlockPrediction(probabilities, records)

    def summary(self) -> dict[str, Any]:
        rows = {"training_rows": len(self.training_rows_)}
        return self.embedding_.summary() | rows | self.head_.summary()

    def eigenvalue_curves(self) -> dict[str, list[Any]]:
        return self._embedding.eigenvalue_curves()

    @property
    def solution_(self) -> FrozenSolution:
        return self.embedding_.solution_

    @property
    def graph_(self) -> Graph:
        return self.solution_.graph

    @property
    def node_features_(self) -> torch.Tensor:
        return self.solution_.features

    @property
    def _embedding(self) -> KSSEEmbedding:
        """The fitted embedding, under the settings that may be changed after a fit."""
        for name in "mode", "reuse_beta", "tol", "backend", "device", "distributed", "solver":
            setattr(self.embedding_, name, getattr(self, name))
        return self.embedding_

    def _new_embedding(self) -> KSSEEmbedding:
        names = KSSEEmbedding().get_params(deep=False)
        embedding = KSSEEmbedding(**{name: getattr(self, name) for name in names})
        for name in "seed_", "n_features_in_", "feature_names_in_":
            if hasattr(self, name):
                setattr(embedding, name, getattr(self, name))
        return embedding

    def _fit_head(
        self,
        train: LabelledRows,
        validation: LabelledRows | None,
        share: Self | None,
        tuned: Mapping[str, Any] | None,
        timed: Stopwatch,
    ) -> None:
        """Under the default protocol both modes train on the inductive embedding.

        It is free of the graph's noise, and lets one head serve both.
        """
        embedding, device, channels = self.embedding_, timed.device, self.n_features_in_
        weights = self._class_weights(self.class_weight, train.labels)
        choice = given_choice(self.penalty, tuned)
        self.readout_ = self.head_problem_ = None
        if self.protocol != "paper":
            inputs = validation and validation.fingerprint, weights, repr([choice, self.recipe])
            self.head_problem_ = fingerprint(*inputs)
            if share is not None and share.head_problem_ == self.head_problem_:
                self.readout_, self.head_ = share.readout_, share.head_
                return
            with timed("embed"):
                self.readout_ = self._readout(embedding.embed_values(self.solution_.anchor_values))

        def sample(rows: LabelledRows) -> Sample:
            if self.protocol == "paper":
                chunks = embedding.embed_training_rows(rows)
            else:
                chunks = self._read_inductively(rows.features, rows.rows)
            with timed("embed"):
                return Sample(gather(chunks, (len(rows), channels), device), rows.labels, weights)

        rows = sample(train)
        if self.recipe is None and self.protocol != "paper":
            held = None if validation is None or choice else sample(validation)
            with timed("head"):
                self.head_ = fit_head(rows, held, embedding.node_values_.scale, choice, device)
            return
        with timed("head"):
            scaling = HeadInput(ChannelScale.identity(channels))
            if self.protocol != "paper":
                scaling = HeadInput.standardised(rows.rows)
                rows = rows.scaled(scaling, device)
            parameters, curve = (self.recipe or AdamWRecipe()).fit(rows, device, self.seed_)
            self.head_ = LinearHead(scaling, parameters, None, curve=curve)

    def _readout(self, anchor_embedding: torch.Tensor) -> Readout:
        values = self.solution_.anchor_values.to(anchor_embedding.device)
        return Readout.fit(anchor_embedding, self.embedding_.node_values_.unsquashed(values))

    def _read(self, embedding: torch.Tensor, readout: Readout | None) -> torch.Tensor:
        if readout is None:
            return embedding
        return self.embedding_.node_values_.unmixed(readout(embedding))

    def _read_inductively(
        self, features: torch.Tensor, rows: np.ndarray | None = None
    ) -> Iterator[torch.Tensor]:
        for chunk in self._embedding.embed_inductively(features, rows):
            yield self._read(chunk, self.readout_)

    def _classify(self, block: Block) -> dict[str, Any]:
        """Each block gets its own readout, because its queries shift and bend the eigenvectors."""
        readout = self.readout_ and self._readout(block.anchor_embedding)
        rows = self._read(block.embedding, readout)
        probabilities = self.head_.probabilities([rows], len(rows))
        return {"probabilities": torch.from_numpy(probabilities), **block.record}

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "embedding": self._embedding._fitted_state(),
            "readout": self.readout_ and dict(vars(self.readout_)),
            "head": self.head_.state(),
            "head_problem": self.head_problem_,
            "training_rows": torch.from_numpy(self.training_rows_),
        }

    @staticmethod
    def _from_version_1(fitted: dict[str, Any]) -> dict[str, Any]:
        return {
            "embedding": KSSEEmbedding._from_version_1(fitted),
            "readout": None,
            "head": LinearHead.from_version_1(fitted["head"]),
            "head_problem": None,
            "training_rows": fitted["training_rows"],
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.embedding_ = self._new_embedding()
        self.embedding_._restore(fitted["embedding"])
        self.affinity = self.embedding_._end_fit().affinity
        self.readout_ = fitted["readout"] and Readout(**fitted["readout"])
        self.head_, self.head_problem_ = (
            LinearHead.from_state(fitted["head"]),
            fitted["head_problem"],
        )
        self.training_rows_ = fitted["training_rows"].numpy()

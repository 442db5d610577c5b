"""Deliberate leaks of the queries' labels, to measure what they would buy.

Nothing outside the audit places a node or fills a block by its label, or may import this module.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ksse.audit.design import PAPER_SIZE
from ksse.devices import choose_device
from ksse.estimators.baselines import LinearProbe
from ksse.estimators.classifier import KSSEClassifier
from ksse.estimators.embedding.channels import SPREAD
from ksse.estimators.embedding.placement import plan_shape
from ksse.estimators.sampling import stratified_subset
from ksse.estimators.scaling import ChannelScale
from ksse.features.sets import FeatureSets, Split
from ksse.graph import Graph, QCGraph
from ksse.solver import ChannelSolution

# Nodes times channels. The FFT solver and short shifts cost over 20 ordinary solves each, which
# would be most of an audit at the paper's size.
_MOST_VALUES = 12_000_000


def hits_in_balanced_blocks(classifier: KSSEClassifier, test: Split, seed: int) -> torch.Tensor:
    """Deal each class's queries evenly over the blocks, which takes their true labels."""
    labels = test.labels.numpy()
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    blocks = math.ceil(len(labels) / classifier.summary()["thawed"])
    hits = np.empty(len(labels), dtype=bool)
    for block in range(blocks):
        members = order[block::blocks]
        hits[members] = classifier.predict(test.features[members]) == labels[members]
    return torch.from_numpy(hits)


def short_shifts(size: int, column_weight: int) -> QCGraph:
    """Joins each node to those beside it, which in class order are of its own class."""
    return QCGraph(size, 1, [(0, 0, shift) for shift in range(1, column_weight + 1)])


@dataclass(frozen=True)
class OneGraph:
    """Frozen rows and one block of queries, solved together, with the head fitted on that solve.

    The same rows can be placed at random or by true class, so the leak has an exact control.
    A large graph gets a random sample of the channels.
    """

    features: torch.Tensor  # frozen rows, then queries
    labels: np.ndarray
    frozen: int
    seed: int
    device: str

    @staticmethod
    def of(sets: FeatureSets, seed: int, device: str) -> "OneGraph":
        shape = plan_shape(len(sets.train), len(sets.class_names), None, None)
        rng, train_labels = np.random.default_rng(seed), sets.train.labels.numpy()
        rows = rng.permutation(len(sets.train))
        rows = rows[stratified_subset(train_labels[rows], shape.frozen)]
        # Every seed has the same queries, so that the intervals can pair them.
        room = max(shape.thawed, PAPER_SIZE - len(rows))
        queries = np.random.default_rng(0).permutation(len(sets.test))[:room]
        features = torch.cat([sets.train.features[rows], sets.test.features[queries]])
        if features.numel() > _MOST_VALUES:
            channels = rng.permutation(features.shape[1])[: _MOST_VALUES // len(features)]
            features = features[:, channels]
        scale = ChannelScale.of_rows(features[: len(rows)])
        scaled = scale(features).mul_(SPREAD).to(choose_device(device))
        labels = np.concatenate([train_labels[rows], sets.test.labels.numpy()[queries]])
        return OneGraph(scaled, labels, len(rows), seed, device)

    def placement(self, *, sorted_by_class: bool) -> np.ndarray:
        """The row on each node."""
        rows = np.random.default_rng([self.seed, 1]).permutation(len(self.labels))
        return rows[np.argsort(self.labels[rows], kind="stable")] if sorted_by_class else rows

    def classify(
        self, graph: Graph, solve: Callable[..., ChannelSolution], *, sorted_by_class: bool
    ) -> tuple[torch.Tensor, ChannelSolution]:
        """Whether each query is classified correctly, and the solve."""
        rows = self.placement(sorted_by_class=sorted_by_class)
        solution = solve(self.features[rows], graph)
        embedding, frozen = solution.embedding[np.argsort(rows)], self.frozen
        head = LinearProbe(device=self.device, random_state=self.seed)
        head.fit(embedding[:frozen], self.labels[:frozen])
        return torch.from_numpy(head.predict(embedding[frozen:]) == self.labels[frozen:]), solution

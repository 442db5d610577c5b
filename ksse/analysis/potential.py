"""The potential that surgery lowers."""

from collections.abc import Iterator, Sequence

import numpy as np

from ksse.analysis.cycles import Cycles, short_cycles, tanner_graph
from ksse.analysis.weights import ChannelWeights
from ksse.graph import QCGraph

_TANNER_LENGTHS = (4, 6)
_HARMFUL_QUANTILE = 0.9
_SAMPLES = 100_000


class Potential:
    """Terms compared in order, each a mean over the channels:

    1. Tanner 4-cycles.
    2. Harmful trapping sets: the frustrated Tanner cycles of two or three columns whose radius, the
       geometric mean of |t|, would rank in the top tenth on the `reference` graph.
    3. For each length up to `longest_cycle`, the sum of prod |t| over the interaction graph's
       frustrated cycles.

    Cycles are sampled by a seeded hash, so a graph always has the same potential.
    """

    def __init__(
        self, reference: QCGraph, weights: ChannelWeights, longest_cycle: int, seed: int
    ) -> None:
        self.weights, self.seed = weights, seed
        self.lengths = range(3, longest_cycle + 1)
        self.names = ["tanner_four_cycles", "harmful_trapping_sets"]
        self.names += [f"frustrated_{length}_cycles" for length in self.lengths]
        self._thresholds = []
        for length in _TANNER_LENGTHS:
            products = self._cycles(tanner_graph(reference), length).products(reference, weights)
            frustrated = products[products < 0]
            # Among cycles of one length, the radius ranks as the product's size does.
            self._thresholds.append(
                np.quantile(frustrated, 1 - _HARMFUL_QUANTILE) if len(frustrated) else 0.0
            )

    def terms(self, graph: QCGraph) -> Iterator[float]:
        """Computed as they are asked for: the later ones only break ties."""
        yield graph.tanner_four_cycles()
        tanner, harmful = tanner_graph(graph), 0.0
        for length, threshold in zip(_TANNER_LENGTHS, self._thresholds, strict=True):
            cycles = self._cycles(tanner, length)
            harmful += cycles.total(cycles.products(graph, self.weights) < threshold).mean()
        yield float(harmful)
        for length in self.lengths:
            cycles = self._cycles(graph, length)
            yield float(cycles.total(np.maximum(-cycles.products(graph, self.weights), 0)).mean())

    def is_below(self, graph: QCGraph, terms: Sequence[float]) -> bool:
        pairs = zip(self.terms(graph), terms, strict=True)
        return next((own < other for own, other in pairs if own != other), False)

    def _cycles(self, graph: QCGraph, length: int) -> Cycles:
        return short_cycles(graph, length, samples=_SAMPLES, seed=self.seed)

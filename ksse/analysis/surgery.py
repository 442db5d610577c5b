"""Star-domain surgery: a search over circulant shifts that lowers a lexicographic potential."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ksse.affinity import Affinity
from ksse.analysis.potential import Potential
from ksse.analysis.survey import channel_summary, graph_summary, trapping_summary
from ksse.analysis.trapping_sets import find_trapping_sets
from ksse.analysis.weights import ChannelWeights, varying_channels
from ksse.arrays import as_features, whole_number
from ksse.errors import InputError
from ksse.graph import Graph, QCGraph

_CERTIFIED_CHANNELS = 2
_CERTIFIED_TRAPPING_SETS = 30  # of each size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surgery:
    """Changes one shift at a time, so the graph stays quasi-cyclic with the same protograph.

    A move is kept if it lowers the `Potential` and leaves the expansion no lower than at the start.
    The search ends when no move helps, or after `proposals`. It weighs edges by `channels` random
    feature channels, at the temperatures that they have on the given graph.
    """

    proposals: int = 2000
    longest_cycle: int = 4
    channels: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number(self.proposals, "proposals")
        whole_number(self.longest_cycle, "longest_cycle", minimum=3)
        whole_number(self.channels, "channels")
        whole_number(self.seed, "seed", minimum=0)

    def __call__(
        self, graph: Graph, features: Any, affinity: Affinity | None = None
    ) -> tuple[QCGraph, dict[str, Any]]:
        """The new graph, and a record in plain values. Pass only the frozen nodes' features."""
        if not isinstance(graph, QCGraph):
            raise InputError("surgery changes circulant shifts, so it needs a quasi-cyclic graph")
        features = as_features(features)
        order = varying_channels(features, self.seed)
        searched, held_out = (
            Potential(
                graph,
                ChannelWeights.at_crossing(features, graph, affinity, channels),
                self.longest_cycle,
                seed,
            )
            # A search also fits its sample's noise, so the gain is measured again on another.
            for seed, channels in enumerate(
                (order[: self.channels], order[-self.channels :]), start=self.seed
            )
        )
        result, record = self.search(graph, searched)
        log.info("Surgery kept %d of %d proposed moves", record["moves"], record["proposed"])

        def certificates(subject: QCGraph) -> dict[str, Any]:
            channels = held_out.weights.channels[:_CERTIFIED_CHANNELS]
            weights = ChannelWeights.at_crossing(features, subject, affinity, channels)
            sets = find_trapping_sets(subject, limit=_CERTIFIED_TRAPPING_SETS, seed=self.seed)
            return {
                "potential": list(searched.terms(subject)),
                "held_out_potential": list(held_out.terms(subject)),
                "graph": graph_summary(subject),
                "trapping_sets": trapping_summary(subject, sets, weights, self.seed),
                "channels": [
                    channel_summary(subject, weights, index, self.seed)
                    for index in range(len(weights.channels))
                ],
            }

        before = certificates(graph)
        return result, {
            "settings": asdict(self),
            **record,
            "potential_terms": searched.names,
            "before": before,
            "after": before if result is graph else certificates(result),
        }

    def search(self, graph: QCGraph, potential: Potential) -> tuple[QCGraph, dict[str, Any]]:
        """The search alone, without certificates."""
        least_expansion, most_components = graph.expansion, graph.components
        entries, terms = graph.entries, list(potential.terms(graph))
        all_moves = len(entries) * graph.circulant_size
        moves = proposed = since_last_move = 0
        for proposed, (entry, shift) in enumerate(self._moves(graph), start=1):  # noqa: B007
            since_last_move += 1
            changed = entries.copy()
            changed[entry, 2] = shift
            candidate = _rewired(graph, changed)
            # The tests come cheapest first.
            if (
                candidate is not None
                and candidate.tanner_four_cycles() <= terms[0]
                and candidate.components <= most_components
                and candidate.expansion >= least_expansion
                and potential.is_below(candidate, terms)
            ):
                graph, entries, terms = candidate, changed, list(potential.terms(candidate))
                moves, since_last_move = moves + 1, 0
            if since_last_move == all_moves:
                break
        ending = "local_minimum" if since_last_move == all_moves else "budget"
        return graph, {"proposed": proposed, "moves": moves, "ending": ending}

    def _moves(self, graph: QCGraph) -> Iterator[tuple[int, int]]:
        """Every (entry, shift) in a random order, round and round, until the budget is spent."""
        count = len(graph.entries) * graph.circulant_size
        order = np.random.default_rng(self.seed).choice(count, min(count, self.proposals), False)
        for proposal in range(self.proposals):
            yield divmod(int(order[proposal % len(order)]), graph.circulant_size)


def _rewired(graph: QCGraph, entries: np.ndarray) -> QCGraph | None:
    """The graph of `entries`, unless it loses an edge to a loop or to another edge."""
    on_diagonal = (entries[:, 0] == entries[:, 1]) & (entries[:, 2] == 0)
    if on_diagonal.all() or len(np.unique(entries, axis=0)) < len(entries):
        return None
    candidate = QCGraph(graph.circulant_size, graph.blocks, entries)
    return candidate if np.array_equal(candidate.degrees(), graph.degrees()) else None

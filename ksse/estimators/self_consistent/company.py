"""Whether a call's queries are company that the loop can learn from.

The loop assumes that every query belongs to a known class, and that several classes are present.
Unknown classes drag the class means away, and a single class is cut into pieces. Both leave two
signs that need no label: the queries lie closer to each other than to the training rows, and the
loop overrules the probe often. Each sign alone also occurs in calls that the loop handles well.
"""

import torch
from torch.nn.functional import normalize

from ksse.estimators.neighbours import nearest_neighbours
from ksse.estimators.self_consistent.geometry import RobustScaling, evenly
from ksse.onednn import inner_products

FEWEST_QUERIES = 8  # fewer teach the loop nothing, and their signs cannot be measured
_MEASURED, _QUERIES, _NODES = 512, 2_048, 8_192  # the sizes of the samples
# Chosen on validation episodes of 5 to 68 classes, with 1 and 4 labels per class.
_HARMLESS_CROWDING = 0.5
_NO_DOUBT, _FULL_DOUBT = 0.032, 0.08


def crowding(nodes: torch.Tensor, queries: torch.Tensor) -> float:
    """How many other queries are closer to a query than its nearest node is, relative to chance.

    It is 1 if both sets of rows come from one distribution, and a little less for stratified nodes.
    """
    nodes, queries = evenly(nodes, _NODES), evenly(queries, _QUERIES)
    rows = torch.cat([nodes, queries])
    rows = normalize(RobustScaling.of_rows(rows).in_place(rows))
    nodes, queries = rows.split([len(nodes), len(queries)])
    measured = queries[:_MEASURED]
    nearest_node = nearest_neighbours(measured, nodes, 1, rows.device)[0]
    closer = inner_products(measured, queries).fill_diagonal_(-2) > nearest_node
    return int(closer.sum()) / len(measured) * (len(nodes) + 1) / (len(queries) - 1)


def transductive_share(crowded: float, answers: torch.Tensor, probe: torch.Tensor) -> float:
    """The weight of the loop's `answers` (Q, K) beside the inductive ones, from 0 to 1.

    With many classes the probe is wrong more often, so the loop may overrule it more.
    """
    overruled = int((answers.argmax(1) != probe.argmax(1)).sum()) / len(answers)
    doubt = (crowded - _HARMLESS_CROWDING) * overruled / answers.shape[1] ** 0.5
    return min(max((_FULL_DOUBT - doubt) / (_FULL_DOUBT - _NO_DOUBT), 0.0), 1.0)

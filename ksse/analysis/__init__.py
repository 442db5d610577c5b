"""Cycles, trapping sets, Bethe quantities and surgery.

`weights` are t = tanh(beta J), one for each edge in the order of `graph.edges()`.
"""

from ksse.analysis.beliefs import belief_propagation
from ksse.analysis.bethe import bethe_free_energy, bethe_hessian
from ksse.analysis.cycles import frustration, girth, short_cycles, tanner_graph
from ksse.analysis.landscape import correlation_dimension, descents, star_domain
from ksse.analysis.loop_series import log_partition, loop_error, loop_error_by_length
from ksse.analysis.non_backtracking import (
    dobrushin_number,
    non_backtracking_operator,
    non_backtracking_radius,
)
from ksse.analysis.surgery import Surgery
from ksse.analysis.trapping_sets import find_trapping_sets, spectral_test
from ksse.analysis.weights import ChannelWeights

__all__ = [
    "ChannelWeights",
    "Surgery",
    "belief_propagation",
    "bethe_free_energy",
    "bethe_hessian",
    "correlation_dimension",
    "descents",
    "dobrushin_number",
    "find_trapping_sets",
    "frustration",
    "girth",
    "log_partition",
    "loop_error",
    "loop_error_by_length",
    "non_backtracking_operator",
    "non_backtracking_radius",
    "short_cycles",
    "spectral_test",
    "star_domain",
    "tanner_graph",
]

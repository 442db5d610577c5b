"""Belief propagation on an Ising model whose edges have weights t = tanh(beta J)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit

from ksse.analysis.weights import checked_values, ising_weights
from ksse.arrays import as_tensor, positive_number, whole_number
from ksse.errors import InputError
from ksse.graph import Graph
from ksse.solver.threads import run_in_pieces


@dataclass(frozen=True)
class Beliefs:
    """Each field has a leading axis of starts if `start` had one."""

    magnetisation: np.ndarray  # (N,)
    converged: np.ndarray
    sweeps: np.ndarray


def belief_propagation(
    graph: Graph,
    weights: Any,
    field: Any = None,
    *,
    start: Any = None,
    tol: float = 1e-10,
    max_sweeps: int = 1000,
) -> Beliefs:
    """Update the nodes in turn until no message moves by more than `tol`.

    `field` is beta h on each node. `start` holds magnetisations, (N,) or (starts, N). By default
    they are zero, which without a field is a fixed point at any temperature.
    """
    values = ising_weights(graph, weights)
    fields = np.zeros(graph.size) if field is None else checked_values(field, graph.size, "field")
    first = np.zeros(graph.size) if start is None else as_tensor(start, "start").cpu().numpy()
    if first.shape[-1:] != (graph.size,) or not (np.abs(first) <= 1).all():
        raise InputError(f"start must hold {graph.size} magnetisations from -1 to 1")
    tol, max_sweeps = positive_number(tol, "tol"), whole_number(max_sweeps, "max_sweeps")

    bounds, slot_edges, arriving, senders = _message_layout(graph)
    slot_weights = values[slot_edges]
    magnetisation = np.array(first, dtype=np.float64, order="C").reshape(-1, graph.size)
    sweeps = np.empty(len(magnetisation), dtype=np.int64)
    model = bounds, arriving, slot_weights, np.tanh(fields)

    def descend(thread: int, runs: slice) -> None:
        messages = np.empty(len(arriving))
        for run in range(len(sweeps))[runs]:
            messages[arriving] = slot_weights * magnetisation[run][senders]
            sweeps[run] = _sweep(*model, messages, magnetisation[run], tol, max_sweeps)

    run_in_pieces(descend, len(sweeps), torch.get_num_threads())
    taken = sweeps.reshape(first.shape[:-1])
    return Beliefs(
        magnetisation.reshape(first.shape), taken <= max_sweeps, np.minimum(taken, max_sweeps)
    )


def _message_layout(graph: Graph) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each node's span of slots; and each slot's edge, arriving message and sender.

    An edge's two messages lie side by side, and edges are ordered by the distance between their
    ends. On a quasi-cyclic graph, successive nodes then use the same cache lines.
    """
    low, high = graph.edges().numpy().T
    place = np.empty(len(low), dtype=np.uint32)
    place[np.argsort(high - low, kind="stable")] = np.arange(len(low))
    slots = graph.adjacency(np.arange(1, len(low) + 1, dtype=np.int32))
    from_below = slots.indices < np.arange(graph.size).repeat(np.diff(slots.indptr))
    return slots.indptr, slots.data - 1, 2 * place[slots.data - 1] + from_below, slots.indices


@njit(cache=True, nogil=True, error_model="numpy")
def _sweep(
    bounds: np.ndarray,
    arriving: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    messages: np.ndarray,
    magnetisation: np.ndarray,
    tol: float,
    max_sweeps: int,
) -> int:
    """A message is t times a cavity magnetisation, so that updates need no tanh or atanh."""
    local = np.empty(np.diff(bounds).max())  # one node's messages, in a row for the vector unit
    for sweep in range(1, max_sweeps + 1):
        moved = False
        for node in range(len(bias)):
            own = arriving[bounds[node] : bounds[node + 1]]
            own_weights = weights[bounds[node] : bounds[node + 1]]
            for k in range(len(own)):
                local[k] = messages[own[k]]
            up, down = 1 + bias[node], 1 - bias[node]
            for k in range(len(own)):
                up, down = up * (1 + local[k]), down * (1 - local[k])
                if k % 4 == 3 and not 1e-100 < up + down < 1e100:
                    up, down = up / (up + down), down / (up + down)
            magnetisation[node] = (up - down) / (up + down)
            for k in range(len(own)):
                cavity_up, cavity_down = up * (1 - local[k]), down * (1 + local[k])
                local[k] = own_weights[k] * ((cavity_up - cavity_down) / (cavity_up + cavity_down))
            for k in range(len(own)):
                leaving = own[k] ^ np.uint32(1)
                moved |= not abs(local[k] - messages[leaving]) <= tol
                messages[leaving] = local[k]
        if not moved:
            return sweep
    return max_sweeps + 1

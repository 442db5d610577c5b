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

    slots = graph.adjacency(np.arange(1, len(values) + 1))
    slot_weights = values[slots.data - 1]
    slots.data = np.arange(slots.nnz)
    reverse = slots.T.tocsr().data
    magnetisation = np.array(first, dtype=np.float64, order="C").reshape(-1, graph.size)
    sweeps = np.empty(len(magnetisation), dtype=np.int64)
    model = slots.indptr, reverse, slot_weights, np.tanh(fields)

    def descend(thread: int, runs: slice) -> None:
        for run in range(len(sweeps))[runs]:
            incoming = slot_weights * magnetisation[run][slots.indices]
            sweeps[run] = _sweep(*model, incoming, magnetisation[run], tol, max_sweeps)

    run_in_pieces(descend, len(sweeps), torch.get_num_threads())
    taken = sweeps.reshape(first.shape[:-1])
    return Beliefs(
        magnetisation.reshape(first.shape), taken <= max_sweeps, np.minimum(taken, max_sweeps)
    )


@njit(cache=True, nogil=True, error_model="numpy")
def _sweep(
    bounds: np.ndarray,
    reverse: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    incoming: np.ndarray,
    magnetisation: np.ndarray,
    tol: float,
    max_sweeps: int,
) -> int:
    """A message is t times a cavity magnetisation, so that updates need no tanh or atanh."""
    for sweep in range(1, max_sweeps + 1):
        change = 0.0
        for node in range(len(bias)):
            up, down = 1 + bias[node], 1 - bias[node]
            for k in range(bounds[node], bounds[node + 1]):
                up, down = up * (1 + incoming[k]), down * (1 - incoming[k])
                if not 1e-100 < up + down < 1e100:
                    up, down = up / (up + down), down / (up + down)
            magnetisation[node] = (up - down) / (up + down)
            for k in range(bounds[node], bounds[node + 1]):
                cavity_up, cavity_down = up * (1 - incoming[k]), down * (1 + incoming[k])
                message = weights[k] * ((cavity_up - cavity_down) / (cavity_up + cavity_down))
                change = max(change, abs(message - incoming[reverse[k]]))
                incoming[reverse[k]] = message
        if change <= tol:
            return sweep
    return max_sweeps + 1

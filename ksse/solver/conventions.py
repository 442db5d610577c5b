"""What every solver accepts, which channels it calls constant, and the sign of its vectors."""

from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.arrays import as_features, as_tensor
from ksse.errors import InputError
from ksse.graph import Graph


def node_features(features: Any, graph: Graph, affinity: Affinity) -> torch.Tensor:
    """`features` as a finite (N, D) tensor with one row per node of `graph`."""
    features = as_features(features)
    if not isinstance(graph, Graph) or not isinstance(affinity, Affinity):
        raise InputError("the solver needs a ksse.Graph and a ksse.Affinity")
    if len(features) != graph.size:
        raise InputError(
            f"features have {len(features)} rows, but the graph has {graph.size} nodes"
        )
    return features


def channel_betas(beta: Any, channels: int) -> np.ndarray | None:
    """(channels,) float64 from one number or from one per channel. None stays None."""
    if beta is None:
        return None
    values = as_tensor(beta, "beta").cpu().double().numpy()
    if values.shape not in ((), (channels,)) or not np.all((values >= 0) & (values < np.inf)):
        raise InputError("beta must be one finite, non-negative number, or one for each channel")
    return np.broadcast_to(values, channels)


def is_constant(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Whether channels with these extremes differ by rounding at most."""
    return high - low <= 4 * torch.finfo(low.dtype).eps * torch.maximum(low.abs(), high.abs())


def signs(values: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """(C, 1) the signs that give sum v_i (x_i - mean x) >= 0. `values` are overwritten."""
    alignment = values.sub_(values.mean(dim=1, keepdim=True)).mul_(vectors).sum(dim=1, keepdim=True)
    return torch.where(alignment < 0, -1.0, 1.0).to(vectors)

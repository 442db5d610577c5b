"""Embed new samples without a solve, from their own row of H y = 0."""

from typing import Any

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.arrays import as_features, as_tensor
from ksse.errors import InputError
from ksse.solver.backends import backend_device, resolve_backend
from ksse.solver.operator import LARGEST_STRENGTH, kernel_couplings
from ksse.solver.torch_operator import extend_in_torch

_VALUES_PER_CHUNK = 1 << 24


def extend_embedding(
    queries: Any,
    neighbours: Any,
    neighbour_embedding: Any,
    beta: Any,
    mean: Any,
    std: Any,
    affinity: Affinity,
    backend: str = "auto",
) -> torch.Tensor:
    """y = sum_j W_j y_j / (1 + sum_j sinh(beta J_j)^2) for each query, joined to the same K nodes.

    `queries` is (Q, D), the neighbours' features and embedding are (K, D), and `beta`, `mean` and
    `std` come from their graph's solution. No row of the float32 result depends on another query.
    """
    queries, neighbours = as_features(queries, "queries"), as_features(neighbours, "neighbours")
    known = as_features(neighbour_embedding, "the neighbours' embedding")
    beta, mean, std = (as_tensor(v, "beta, mean and std").cpu().double() for v in (beta, mean, std))
    shapes = {queries.shape[1:], neighbours.shape[1:], beta.shape, mean.shape, std.shape}
    if len(shapes) > 1 or known.shape != neighbours.shape:
        raise InputError("queries, neighbours and their solution must have the same channels")
    couplings = kernel_couplings(
        mean.numpy(), std.where(std > 0, 1).numpy(), beta.numpy(), affinity
    )
    # A query may lie far outside the graph's range of values.
    couplings[:, 2] = np.minimum(couplings[:, 2], LARGEST_STRENGTH)

    if torch.float64 in (queries.dtype, neighbours.dtype):
        # Only differences matter: drop the offset before anything is rounded.
        origin = neighbours[0].double()
        queries, neighbours = queries - origin.to(queries.device), neighbours - origin

    resolved = resolve_backend(backend)
    device = backend_device(resolved, queries.device)
    if resolved == "numba":
        from ksse.solver.cpu.inductive import extend

        return extend(queries, neighbours, known, couplings, affinity).to(queries.device)
    if resolved == "cuda":
        from ksse.solver.cuda.check import check_kernels
        from ksse.solver.cuda.operator import extend_on_gpu

        check_kernels(affinity.formula, device)

    def upload(part: torch.Tensor) -> torch.Tensor:
        return part.to(device, torch.float32).contiguous()

    extend_chunk = extend_on_gpu if resolved == "cuda" else extend_in_torch
    graph_side = upload(neighbours), upload(known), upload(torch.from_numpy(couplings.T))
    if queries.numel() <= _VALUES_PER_CHUNK or (resolved == "cuda" and _is_ready(queries, device)):
        return extend_chunk(upload(queries), *graph_side, affinity).to(queries.device)
    result = queries.new_empty(queries.shape, dtype=torch.float32)
    step = max(1, _VALUES_PER_CHUNK // queries.shape[1])
    for chunk, out in zip(queries.split(step), result.split(step), strict=True):
        out.copy_(extend_chunk(upload(chunk), *graph_side, affinity))
    return result


def _is_ready(rows: torch.Tensor, device: torch.device) -> bool:
    """Whether the kernel can read `rows` where they lie."""
    return rows.device == device and rows.dtype == torch.float32 and rows.is_contiguous()

"""The check that every process runs before it trusts the CUDA kernels."""

from functools import cache

import numpy as np
import torch

from ksse.affinity import Affinity
from ksse.errors import BackendError
from ksse.graph import Graph, qc_graph
from ksse.solver.cuda.operator import CudaOperator, extend_on_gpu
from ksse.solver.operator import Batch, StoppingRule
from ksse.solver.torch_operator import TorchOperator, extend_in_torch

_TOLERANCE = 1e-4


@cache
def check_kernels(formula: str, device: torch.device) -> float:
    """Compare the kernels with float64 torch on tiny problems; return the largest difference."""
    circulant = qc_graph(2 * 139, 4, blocks=2)
    general = Graph.from_edges(circulant.edges(), circulant.size)
    full_block = qc_graph(4201, 3)  # 1,024 threads, with more tiles than warps
    affinity = Affinity(formula)
    differences = [
        _difference(graph, affinity, device) for graph in (circulant, general, full_block)
    ]
    difference = float(np.max([*differences, _inductive_difference(affinity, device)]))
    if not difference < _TOLERANCE:
        raise BackendError(
            f"the CUDA kernels differ from the torch operator by {difference:.2g} on {device}; "
            "use backend='numba' or 'torch', and report the output of `ksse doctor`"
        )
    return difference


def _difference(graph: Graph, affinity: Affinity, device: torch.device) -> float:
    tested = CudaOperator(graph, affinity, device)
    tested.batch_size(0 if tested.threads == 1024 else 1 << 30)  # one block then draws both tasks
    reference = TorchOperator(graph, affinity, torch.device("cpu"), torch.float64)
    values = torch.from_numpy(np.random.default_rng(0).random((2, graph.size), dtype=np.float32))
    rows, beta = np.arange(2), np.array([0.02, 0.2])  # within the series' range, and past it
    mean, std = reference.moments(values.double())
    start = (values - 0.5).to(device)
    batch = Batch(values.to(device), mean, std, 1 / std, start, torch.empty_like(start))
    found = tested.lanczos(batch, rows, beta, StoppingRule.of(2, residual=1e-3))

    # The reference measures the kernel's own vector, so no difference in convergence comes in.
    twin = Batch(values.double(), mean, std, 1 / std, batch.iterate.cpu().double(), values.double())
    scale, multiply = reference.scaled_product(twin, rows, beta)
    vectors = twin.iterate.T / scale
    misfit = multiply(vectors) - torch.from_numpy(found.theta) * vectors
    pairs = [
        (np.stack(tested.moments(batch.values)) / std, np.stack([mean, std]) / std),
        (batch.scale.cpu().numpy(), scale.T.numpy()),
        (np.ones(2), vectors.norm(dim=0).numpy()),
        (found.residual, misfit.norm(dim=0).numpy()),
        (
            tested.slope(batch, rows, beta, found.theta),
            reference.slope(twin, rows, beta, found.theta),
        ),
    ]
    return float(np.max([np.abs(ours - theirs).max() for ours, theirs in pairs]))


def _inductive_difference(affinity: Affinity, device: torch.device) -> float:
    rows = torch.from_numpy(np.random.default_rng(0).random((24, 37), dtype=np.float32))
    sizes = [11, 5, 5, 3]
    queries, neighbours, known, couplings = rows.split(sizes)
    expected = extend_in_torch(queries, neighbours, known, couplings, affinity)
    queries, neighbours, known, couplings = rows.to(device).split(sizes)
    found = extend_on_gpu(queries, neighbours, known, couplings, affinity)
    return float((found.cpu() - expected).abs().max())

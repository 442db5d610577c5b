"""`solve_channels`: feature columns in, one critical eigenvector a column out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ksse.affinity import Affinity, PaperAffinity
from ksse.arrays import as_features, as_tensor, positive_number, whole_number
from ksse.devices import free_gpu_memory
from ksse.errors import ConvergenceError, InputError
from ksse.graph import Graph
from ksse.solver.backends import make_operator
from ksse.solver.channel_job import STATISTICS, ChannelJob
from ksse.solver.conventions import channel_betas, node_features
from ksse.solver.driver import MAX_ROUNDS, Status
from ksse.solver.threads import empty_rows

_CPU_MEMORY_BUDGET = 1 << 30
_GPU_MEMORY_BUDGET = 8 << 30  # fixed, so that batches and bits do not depend on what else is free
_PAPER_AFFINITY = PaperAffinity()


@dataclass(frozen=True)
class ChannelSolution:
    """Per channel: (D,) float64 tensors on the CPU. Per node: (N, D), on the features' device."""

    beta: torch.Tensor
    residual: torch.Tensor  # ||L v||
    eigenvalue: torch.Tensor  # v^T L v
    slope: torch.Tensor  # d lambda_min / d ln beta
    mean: torch.Tensor  # of `affinity.similarity` over the edges
    std: torch.Tensor
    status: list[Status]
    eigenvectors: torch.Tensor  # unit columns v
    embedding: torch.Tensor  # sqrt(N) S v
    backend: str


def solve_channels(
    features: Any,
    graph: Graph,
    tol: float = 1e-4,
    backend: str = "auto",
    *,
    affinity: Affinity = _PAPER_AFFINITY,
    start: tuple[Any, Any] | None = None,
    beta: Any = None,
    memory_budget: int | None = None,
    max_rounds: int = MAX_ROUNDS,
    strict: bool = True,
    seed: int = 0,
    distributed: bool = False,
) -> ChannelSolution:
    """For each column of `features` (N, D), find the first zero of lambda_min and its eigenvector.

    Args:
        tol: The bound on ||L v||. Beta's relative error is at most about 5 * tol.
        backend: "auto", "cuda", "numba" or "torch".
        start: (beta, embedding) of a similar problem, to start from.
        beta: Keep these temperatures and find only the eigenvectors; `tol` then bounds
            ||L v - eigenvalue v||.
        memory_budget: Bytes of working memory, beside the input and the result. By default 1 GiB
            on the CPU, and on a GPU 8 GiB or half of what is free, whichever is less.
        strict: Raise `ConvergenceError` if a channel has not converged in `max_rounds`.
        seed: For the second starts that confirm doubtful channels.
        distributed: Share the channels among the ranks of `torch.distributed`. All ranks pass the
            same arguments, and all get the whole result.
    """
    features = node_features(features, graph, affinity)
    size, count = features.shape
    tol = positive_number(tol, "tol")
    # Features are divided by the width once, so that no kernel needs it.
    unit_affinity = Affinity(affinity.formula, clip=affinity.clip)
    operator = make_operator(backend, graph, unit_affinity, features, tol)
    job = ChannelJob(
        operator,
        features,
        affinity.width,
        tol,
        whole_number(max_rounds, "max_rounds"),
        whole_number(seed, "seed", minimum=0),
        *_starting_point(start, beta, features),
        fixed=beta is not None,
    )

    statistics = torch.zeros(count, len(STATISTICS) + 1, dtype=torch.float64)
    eigenvectors, embedding = (
        empty_rows(count, size, operator.dtype, features.device) for _ in range(2)
    )
    shares = _shares(count, distributed)
    mine = shares[dist.get_rank() if len(shares) > 1 else 0]
    step = operator.batch_size(_budget(memory_budget, operator.device))
    # One buffer serves every batch, because fresh memory is slow to touch.
    values = empty_rows(min(step, count), size, operator.dtype, operator.device)
    for first in range(mine.start, mine.stop, step):
        columns = slice(first, min(first + step, mine.stop))
        statistics[columns] = job.solve(columns, values, eigenvectors[columns], embedding[columns])
    if len(shares) > 1:
        for result in (statistics, eigenvectors, embedding):
            _exchange(result, shares, operator.device)

    *columns_of_statistics, codes = statistics.T.contiguous()
    solution = ChannelSolution(
        **dict(zip(STATISTICS, columns_of_statistics, strict=True)),
        status=np.array(list(Status), dtype=object)[codes.long().numpy()].tolist(),
        eigenvectors=eigenvectors.T,
        embedding=embedding.T,
        backend=operator.name,
    )
    if strict and (failed := solution.status.count(Status.NOT_CONVERGED)):
        channel = solution.status.index(Status.NOT_CONVERGED)
        raise ConvergenceError(
            f"{failed} of {count} channels did not converge to tol={tol:g} in {max_rounds} rounds "
            f"(channel {channel} has residual {solution.residual[channel]:.2g}); raise max_rounds "
            "or tol, use a better-connected graph, or pass strict=False and read `status`"
        )
    return solution


def lowest_eigenvalue(features: Any, graph: Graph, beta: Any, **options: Any) -> torch.Tensor:
    """lambda_min(L) of each channel at the given beta. Options are those of `solve_channels`.

    It is NaN where beta |J| can exceed 30, past which the weights overflow.
    """
    solution = solve_channels(features, graph, beta=beta, **options)
    lowered = solution.beta < as_tensor(beta, "beta").cpu()
    return solution.eigenvalue.masked_fill(lowered, torch.nan).masked_fill(solution.std == 0, 1)


def _starting_point(
    start: tuple[Any, Any] | None, beta: Any, features: torch.Tensor
) -> tuple[np.ndarray | None, torch.Tensor | None]:
    vectors = None if start is None else as_features(start[1], "the start's embedding")
    if vectors is not None and vectors.shape != features.shape:
        raise InputError(
            f"the start's embedding has shape {tuple(vectors.shape)}, "
            f"but features have {tuple(features.shape)}"
        )
    if beta is None and start is not None:
        beta = start[0]
    return channel_betas(beta, features.shape[1]), vectors


def _budget(memory_budget: int | None, device: torch.device) -> int:
    if memory_budget is not None:
        return int(positive_number(memory_budget, "memory_budget"))
    if device.type == "cuda":
        return min(_GPU_MEMORY_BUDGET, free_gpu_memory(device) // 2)
    return _CPU_MEMORY_BUDGET


def _shares(count: int, distributed: bool) -> list[slice]:
    ranks = dist.get_world_size() if distributed and dist.is_initialized() else 1
    return [slice(rank * count // ranks, (rank + 1) * count // ranks) for rank in range(ranks)]


def _exchange(result: torch.Tensor, shares: list[slice], device: torch.device) -> None:
    """Give every rank the rows that the others solved."""
    gpu = device if device.type == "cuda" else torch.device("cuda")
    carrier = gpu if dist.get_backend() == "nccl" else result.device
    for rank, share in enumerate(shares):
        rows = result[share].to(carrier)
        dist.broadcast(rows, rank)
        result[share] = rows

"""A batch whose rows are spread over the ranks of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradient)


class SpreadBatch:
    """Where this rank's rows lie in the whole batch. Ranks may hold different numbers of rows.

    Every rank computes the same loss and the backward pass adds them up, so the mean of the
    ranks' parameter gradients, which is what DDP takes, is the gradient of one process.
    """

    def __init__(self, rows: torch.Tensor, across_ranks: bool) -> None:
        self.is_spread = across_ranks and dist.is_available() and dist.is_initialized()
        self.start, self.size = 0, len(rows)
        if self.is_spread:
            counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=rows.device)
            counts[dist.get_rank()] = len(rows)
            dist.all_reduce(counts)
            sizes = counts.tolist()
            self.start, self.size = sum(sizes[: dist.get_rank()]), sum(sizes)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(values) if self.is_spread else values

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, in rank order."""
        if not self.is_spread:
            return rows
        return self.total(pad(rows, (0, 0, self.start, self.size - self.start - len(rows))))

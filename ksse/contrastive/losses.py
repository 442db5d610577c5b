"""The spectral contrastive loss of HaoChen, Wei, Gaidon and Ma (2021), and InfoNCE beside it."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from ksse.arrays import as_tensor, positive_number
from ksse.contrastive.ranks import SpreadBatch
from ksse.errors import InputError


class PairLoss(nn.Module):
    """A loss on two (N, d) tensors whose rows i are views of one image.

    It computes in float32 or wider whatever the inputs and the autocast state. In a process group
    the batch is all ranks' rows together, unless `across_ranks` is false.
    """

    def __init__(self, across_ranks: bool = True) -> None:
        super().__init__()
        self.across_ranks = across_ranks

    def forward(self, z1: torch.Tensor, z2: torch.Tensor) -> torch.Tensor:
        z1, z2 = (z if torch.is_tensor(z) else as_tensor(z, "views") for z in (z1, z2))
        if z1.ndim != 2 or z1.shape != z2.shape:
            raise InputError(
                "the two views must share one shape (batch, dimension); "
                f"got {tuple(z1.shape)} and {tuple(z2.shape)}"
            )
        batch = SpreadBatch(z1, self.across_ranks)
        if batch.size < 2:
            raise InputError(f"a contrastive loss needs at least 2 pairs, not {batch.size}")
        dtype = torch.promote_types(torch.result_type(z1, z2), torch.float32)
        with torch.autocast(z1.device.type, enabled=False):
            return self.evaluate(z1.to(dtype), z2.to(dtype), batch)

    def evaluate(self, z1: torch.Tensor, z2: torch.Tensor, batch: SpreadBatch) -> torch.Tensor:
        raise NotImplementedError


class SpectralContrastiveLoss(PairLoss):
    """-(2/N) sum_i z_i.z'_i + (1/(N(N-1))) sum_{i != j} (z_i.z'_j)^2, on the inputs as given."""

    def evaluate(self, z1: torch.Tensor, z2: torch.Tensor, batch: SpreadBatch) -> torch.Tensor:
        size = batch.size
        positives = torch.linalg.vecdot(z1, z2)
        repulsion = _covariance_repulsion if size > z1.shape[1] else _direct_repulsion
        negatives = repulsion(z1, z2, positives, batch)
        return negatives / (size * (size - 1)) - 2 * batch.total(positives.sum()) / size


def _direct_repulsion(
    z1: torch.Tensor, z2: torch.Tensor, positives: torch.Tensor, batch: SpreadBatch
) -> torch.Tensor:
    products = z1 @ batch.gather(z2).T  # (own rows, N)
    negatives = products.diagonal_scatter(torch.zeros_like(positives), batch.start)
    return batch.total(negatives.square().sum())


def _covariance_repulsion(
    z1: torch.Tensor, z2: torch.Tensor, positives: torch.Tensor, batch: SpreadBatch
) -> torch.Tensor:
    """The sum over all i, j is <Z^T Z, Z'^T Z'>, so ranks exchange only d x d matrices."""
    first, second = batch.total(torch.stack([z1.T @ z1, z2.T @ z2]))
    return (first * second).sum() - batch.total(positives.square().sum())


class InfoNCELoss(PairLoss):
    """SimCLR's form: each of the 2N views picks its partner among the others, by cosine."""

    def __init__(self, temperature: float = 0.5, across_ranks: bool = True) -> None:
        super().__init__(across_ranks)
        self.temperature = positive_number(temperature, "temperature")

    def evaluate(self, z1: torch.Tensor, z2: torch.Tensor, batch: SpreadBatch) -> torch.Tensor:
        z1, z2 = normalize(z1), normalize(z2)
        candidates = torch.cat([batch.gather(z1), batch.gather(z2)])
        logits = torch.cat([z1, z2]) / self.temperature @ candidates.T  # (2 own rows, 2N)
        own = torch.arange(len(z1), device=z1.device) + batch.start
        selves = torch.cat([own, own + batch.size])
        logits = logits.scatter(1, selves[:, None], -torch.inf)
        total = cross_entropy(logits, selves.roll(len(z1)), reduction="sum")
        return batch.total(total) / (2 * batch.size)

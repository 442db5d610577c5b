"""The paper's recipe for the head: a few epochs of AdamW, which stop short of convergence."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.nn.functional import cross_entropy

from ksse.arrays import positive_number, whole_number
from ksse.errors import InputError
from ksse.estimators.linear.search import Sample


@dataclass(frozen=True)
class Batches:
    """Rows and labels in a new, seeded order each time they are iterated."""

    rows: torch.Tensor
    labels: torch.Tensor
    size: int
    generator: torch.Generator
    class_weights: torch.Tensor | None = None
    losses: list[torch.Tensor] = field(default_factory=list)  # of each step so far

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        order = torch.randperm(len(self.rows), generator=self.generator).to(self.rows.device)
        for batch in order.split(self.size):
            yield self.rows[batch], self.labels[batch]

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = cross_entropy(logits, labels, self.class_weights, reduction="sum") / len(labels)
        self.losses.append(loss.detach())
        return loss


@dataclass(frozen=True)
class AdamWRecipe:
    epochs: int = 10
    learning_rate: float = 1e-3
    weight_decay: float = 1e-5
    batch_size: int = 256

    def __post_init__(self) -> None:
        whole_number(self.epochs, "epochs")
        whole_number(self.batch_size, "batch_size")
        positive_number(self.learning_rate, "learning_rate")
        if not isinstance(self.weight_decay, numbers.Real) or not self.weight_decay >= 0:
            raise InputError(f"weight_decay must be zero or more, not {self.weight_decay!r}")

    @torch.inference_mode(False)
    def fit(
        self, train: Sample, device: torch.device, seed: int
    ) -> tuple[torch.Tensor, list[float]]:
        """Each class's coefficients and intercept (K, D + 1), and each epoch's mean loss."""
        rows, classes = train.rows, int(train.labels.max()) + 1
        # The loss is convex, so zeros are as good a start as any, and draw no random numbers.
        layer = torch.nn.utils.skip_init(
            torch.nn.Linear, rows.shape[1], classes, device=device, dtype=rows.dtype
        )
        for parameter in layer.parameters():
            torch.nn.init.zeros_(parameter)
        batches = Batches(
            rows,
            torch.from_numpy(train.labels).to(rows.device),
            self.batch_size,
            torch.Generator().manual_seed(seed),
            None if train.class_weights is None else train.class_weights.to(device, copy=True),
        )
        with torch.enable_grad():
            self.train(layer, batches, device)
        losses = torch.stack(batches.losses).cpu().split(len(batches)) if batches.losses else ()
        parameters = torch.cat([layer.weight, layer.bias[:, None]], 1).detach().cpu()
        return parameters, [float(epoch.mean()) for epoch in losses]

    def optimizer(self, layer: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            layer.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )

    def train(self, layer: torch.nn.Module, batches: Batches, device: torch.device) -> None:
        optimizer = self.optimizer(layer)
        for _ in range(self.epochs):
            for rows, labels in batches:
                optimizer.zero_grad()
                batches.loss(layer(rows.to(device)), labels.to(device)).backward()
                optimizer.step()

"""The heads as Lightning modules: the paper's recipe, and a whole classifier."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.nn.functional import cross_entropy

from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier, restore_estimator
from ksse.estimators.linear.adamw import AdamWRecipe, Batches
from ksse.modules.trainer import contained_trainer


class HeadModule(LightningModule):
    """Trains a linear layer on embeddings."""

    def __init__(self, layer: torch.nn.Module, recipe: AdamWRecipe) -> None:
        super().__init__()
        self.layer = layer
        self.recipe = recipe

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        rows, labels = batch
        return cross_entropy(self.layer(rows), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.recipe.optimizer(self.layer)


class LightningRecipe(AdamWRecipe):
    """The AdamW recipe under Lightning's trainer; it takes the same steps as the plain loop."""

    def train(self, layer: torch.nn.Module, batches: Batches, device: torch.device) -> None:
        with contained_trainer(device, {}, max_epochs=self.epochs) as trainer:
            trainer.fit(HeadModule(layer, self), batches)


class ClassifierModule(LightningModule):
    """A classifier under `Trainer.fit`, `test` and `predict`, and in Lightning's checkpoints.

    Batches are (features, class numbers). They are collected and handed over whole: a loader's
    order follows the classes, so it must not decide which queries share a block.
    """

    def __init__(self, classifier: FeatureClassifier | None = None) -> None:
        super().__init__()
        self.classifier: Any = classifier
        self.automatic_optimization = False
        self._batches: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            raise InputError("a classifier needs all rows in one process; use Trainer(devices=1)")
        self._batches.clear()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def training_step(self, batch: Sequence[torch.Tensor]) -> None:
        self._collect("train", batch)

    def validation_step(self, batch: Sequence[torch.Tensor]) -> None:
        if not self.trainer.sanity_checking:
            self._collect("val", batch)

    def on_train_epoch_end(self) -> None:
        self.classifier.fit(*self._collected("train"), *self._collected("val"))
        self.trainer.should_stop = True

    def test_step(self, batch: Sequence[torch.Tensor]) -> None:
        self._collect("test", batch)

    def on_test_epoch_end(self) -> None:
        self.log("top1", 100 * self.classifier.score(*self._collected("test")))

    def predict_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        if batch_index and getattr(self.classifier, "mode", None) == "transductive":
            raise InputError("a transductive classifier needs all its queries in one batch")
        return self(batch if isinstance(batch, torch.Tensor) else batch[0])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.classifier.predict_proba(features)).to(features.device)

    def get_extra_state(self) -> dict[str, Any]:
        return self.classifier.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.classifier = restore_estimator(state)

    def _collect(self, split: str, batch: Sequence[torch.Tensor]) -> None:
        features, labels = batch
        self._batches[split].append((features.detach().cpu(), labels.cpu()))

    def _collected(self, split: str) -> list[torch.Tensor]:
        """Features and labels; nothing if the split had no loader."""
        return [torch.cat(part) for part in zip(*self._batches.pop(split, ()), strict=True)]

"""The heads as Lightning modules: one that trains by the paper's recipe, one that predicts."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.functional import cross_entropy

from ksse.estimators.adamw import AdamWRecipe, Batches
from ksse.estimators.base import FeatureClassifier, restore_estimator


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
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index or torch.cuda.current_device()] if device.type == "cuda" else 1,
            max_epochs=self.epochs,
            barebones=True,
            # Each process trains its own head, whatever Slurm or torchrun has set up around it.
            plugins=[LightningEnvironment()],
        )
        trainer.fit(HeadModule(layer, self), batches)


class ClassifierModule(LightningModule):
    """A fitted classifier for `Trainer.predict`, `Trainer.test` and Lightning's checkpoints.

    A transductive classifier solves its graph for each batch, so make batches large.
    """

    def __init__(self, classifier: FeatureClassifier | None = None) -> None:
        super().__init__()
        self.classifier: Any = classifier

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.classifier.predict_proba(features)).to(features.device)

    def predict_step(self, batch: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
        return self(batch if isinstance(batch, torch.Tensor) else batch[0])

    def test_step(self, batch: Sequence[Any]) -> None:
        features, labels = batch
        self.log("top1", 100 * self.classifier.score(features, labels), batch_size=len(features))

    def get_extra_state(self) -> dict[str, Any]:
        return self.classifier.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.classifier = restore_estimator(state)

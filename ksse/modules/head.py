"""The heads as Lightning modules: the paper's recipe, and a whole classifier."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier, restore_estimator
from ksse.estimators.linear.adamw import AdamWRecipe, Batches
from ksse.modules.trainer import contained_trainer


class HeadModule(LightningModule):
    """Trains a linear layer on embeddings."""

    def __init__(self, layer: torch.nn.Module, recipe: AdamWRecipe, batches: Batches) -> None:
        super().__init__()
        self.layer = layer
        self.recipe = recipe
        self.batches = batches

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        rows, labels = batch
        return self.batches.loss(self.layer(rows), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.recipe.optimizer(self.layer)


class LightningRecipe(AdamWRecipe):
    """The AdamW recipe under Lightning's trainer; it takes the same steps as the plain loop."""

    def train(self, layer: torch.nn.Module, batches: Batches, device: torch.device) -> None:
        with contained_trainer(device, {}, max_epochs=self.epochs) as trainer:
            trainer.fit(HeadModule(layer, self, batches), batches)


class ClassifierModule(LightningModule):
    """A classifier under `Trainer.fit`, `test` and `predict`, and in Lightning's checkpoints.

    Batches are (features, class numbers). They are collected and handed over whole: a loader's
    order follows the classes, so it must not decide which queries share a block.
    """

    def __init__(self, classifier: FeatureClassifier | None = None, **fit_options: Any) -> None:
        super().__init__()
        self.classifier: Any = classifier
        self.fit_options = fit_options
        self.automatic_optimization = False
        self._batches: dict[str, list[Sequence[Any]]] = defaultdict(list)

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            raise InputError("a classifier needs all rows in one process; use Trainer(devices=1)")
        self._batches.clear()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """The classifier moves the features itself, once, and only if they fit."""
        return batch

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def training_step(self, batch: Sequence[torch.Tensor]) -> None:
        self._batches["train"].append(batch)

    def validation_step(self, batch: Sequence[torch.Tensor]) -> None:
        if not self.trainer.sanity_checking:
            self._batches["val"].append(batch)

    def on_train_epoch_end(self) -> None:
        self.classifier.fit(*self._collected("train"), *self._collected("val"), **self.fit_options)
        self.trainer.should_stop = True

    def test_step(self, batch: Sequence[torch.Tensor]) -> None:
        self._batches["test"].append(batch)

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

    def _collected(self, split: str) -> list[Any]:
        """Features and labels; nothing if the split had no loader."""
        parts = zip(*self._batches.pop(split, ()), strict=True)
        return [part[0] if len(part) == 1 else torch.cat(part) for part in parts]


class _Answering(ClassifierModule):
    """Keeps what one of the estimator's methods returns, which Lightning would copy."""

    def __init__(self, estimator: Any, method: str, keywords: dict[str, Any]) -> None:
        super().__init__(estimator)
        self.method, self.keywords = method, keywords

    def predict_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        self.answer = getattr(self.classifier, self.method)(batch, **self.keywords)
        return torch.empty(0)


def fit_under_trainer(
    classifier: FeatureClassifier,
    features: Any,
    labels: Any,
    device: torch.device,
    options: Mapping[str, Any],
    **fit_options: Any,
) -> None:
    """`classifier.fit`, as a `ClassifierModule` under a trainer with the user's `options`."""
    with contained_trainer(device, options, max_epochs=1, limit_val_batches=0) as trainer:
        trainer.fit(ClassifierModule(classifier, **fit_options), _one_batch((features, labels)))


def predict_under_trainer(
    estimator: Any,
    method: str,
    features: Any,
    device: torch.device,
    options: Mapping[str, Any],
    **keywords: Any,
) -> Any:
    """Call the estimator's `method`, such as "predict_proba" or "transform", under a trainer."""
    module = _Answering(estimator, method, keywords)
    with contained_trainer(device, options, inference_mode=False) as trainer:
        trainer.predict(module, _one_batch(features), return_predictions=False)
    return module.answer


def _one_batch(batch: Any) -> DataLoader[Any]:
    batches: Any = [batch]
    return DataLoader(batches, batch_size=None, collate_fn=lambda whole: whole)

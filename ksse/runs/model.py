"""The model file: fitted heads, with the backbone and class names that give them meaning."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ksse.data.backbone import carried_backbone
from ksse.data.cache import resolve_cache_dir
from ksse.data.compute import Compute
from ksse.data.own_modules import require_trust
from ksse.errors import InputError
from ksse.estimators.base import restore_estimator
from ksse.features.queries import Queries, model_features, ready_features
from ksse.storage import Format


def _with_bit_depth(model: dict[str, Any]) -> dict[str, Any]:
    """Version 1 took the high byte of every 16-bit image."""
    return model | {"backbone": model["backbone"] and model["backbone"] | {"bit_depth": 16}}


MODEL = Format("ksse-model", 2, {1: _with_bit_depth})


@dataclass(frozen=True)
class Model:
    """Its methods take images in any form that `extract_features` does, or their features."""

    classes: list[str]
    backbone: dict[str, Any] | None  # None for a model trained on a feature file
    heads: dict[str, dict[str, Any]]  # estimators' states; their labels index `classes`

    # How it runs here. None of this is saved.
    compute: Compute = field(default_factory=Compute)
    cache_dir: str | Path | None = None
    weights: str | Path | None = None
    trust_code: bool = False

    @property
    def methods(self) -> list[str]:
        return list(self.heads)

    def estimator(self, method: str | None = None) -> Any:
        """The fitted estimator, by default KSSE's. Its labels are positions in `classes`."""
        if not self.heads:
            raise InputError("the model holds no head: its run saved none of its methods")
        method = method or ("ksse" if "ksse" in self.heads else self.methods[0])
        if method not in self.heads:
            raise InputError(f"the model has no method {method!r}, only {', '.join(self.heads)}")
        return restore_estimator(self.heads[method], device=self.compute.device)

    def transformer(self, method: str | None = None) -> Any:
        """The fitted `KSSEEmbedding` of a method, by default of the first that has one."""
        able = [name for name, head in self.heads.items() if head["estimator"] == "KSSEClassifier"]
        if not able or method not in (None, *able):
            choice = f"choose from {', '.join(able)}" if able else "its run saved no KSSE method"
            raise InputError(
                f"the model has no embedding{f' in {method!r}' if method else ''}: {choice}"
            )
        return self.estimator(method or able[0]).embedding_

    def predict(self, images: Any, method: str | None = None) -> np.ndarray:
        """The most probable class's name for each image, in input order."""
        return np.array(self.classes)[self.predict_proba(images, method).argmax(1)]

    def predict_proba(self, features: Any, method: str | None = None) -> np.ndarray:
        """(queries, classes), from features or from images."""
        estimator = self.estimator(method)
        return self.over_all_classes(
            estimator, estimator.predict_proba(self.queries(features).features)
        )

    def embed(self, images: Any, method: str | None = None) -> np.ndarray:
        return self.transformer(method).transform(self.queries(images).features)

    def over_all_classes(self, estimator: Any, known: np.ndarray) -> np.ndarray:
        """An estimator's probabilities, with 0 for each class that had no training sample."""
        probabilities = np.zeros((len(known), len(self.classes)))
        probabilities[:, estimator.classes_] = known
        return probabilities

    def queries(self, inputs: Any, skip_corrupt: bool = False) -> Queries:
        if (ready := ready_features(inputs)) is not None:
            return ready
        if self.backbone is None:
            raise InputError(
                "the model was trained on ready features, so it has no backbone for images; "
                "give features, as an array or an .npy, .npz, .pt or .safetensors file"
            )
        if not self.trust_code:
            require_trust(self.backbone)
        cache = resolve_cache_dir(self.cache_dir)
        backbone = carried_backbone(self.backbone, cache, self.weights)
        return model_features(inputs, backbone, cache, self.compute, skip_corrupt)

    def save(self, path: Path) -> None:
        MODEL.save(path, {"classes": self.classes, "backbone": self.backbone, "heads": self.heads})


def load_model(
    path: str | Path,
    *,
    device: str = "auto",
    batch_size: int | None = None,
    cache_dir: str | Path | None = None,
    weights: str | Path | None = None,
    trust_code: bool = False,
) -> Model:
    """`path` is a model file, or the run directory that holds one.

    `weights` is the backbone's weights file, where it cannot be downloaded. `trust_code` lets a
    model whose backbone is the user's own call installed code to build it.
    """
    path = Path(path).expanduser()
    if (path / "sweep.json").exists():
        raise InputError(f"{path} is a sweep: give one of its jobs, which `ksse report` lists")
    stored = MODEL.load(path / "model.pt" if path.is_dir() else path)
    compute = Compute(device=str(device), batch_size=batch_size)
    return Model(
        stored["classes"],
        stored["backbone"],
        stored["heads"],
        compute,
        cache_dir,
        weights,
        trust_code,
    )

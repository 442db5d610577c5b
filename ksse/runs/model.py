"""The model file: fitted heads, with the backbone and class names that give them meaning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ksse.errors import InputError
from ksse.estimators.base import restore_estimator
from ksse.storage import Format

MODEL = Format("ksse-model", 1)


@dataclass(frozen=True)
class Model:
    classes: list[str]
    backbone: dict[str, Any] | None  # None for a model trained on a feature file
    heads: dict[str, dict[str, Any]]  # estimators' states; their labels index `classes`

    @property
    def methods(self) -> list[str]:
        return list(self.heads)

    def estimator(self, method: str = "ksse") -> Any:
        """The fitted estimator. Its labels are positions in `classes`."""
        if method not in self.heads:
            raise InputError(f"the model has no method {method!r}, only {', '.join(self.heads)}")
        return restore_estimator(self.heads[method])

    def predict_proba(self, features: Any, method: str = "ksse") -> np.ndarray:
        """(queries, classes). A class that had no training sample gets probability 0."""
        estimator = self.estimator(method)
        known = estimator.predict_proba(features)
        probabilities = np.zeros((len(known), len(self.classes)))
        probabilities[:, estimator.classes_] = known
        return probabilities

    def save(self, path: Path) -> None:
        MODEL.save(path, {"classes": self.classes, "backbone": self.backbone, "heads": self.heads})


def load_model(path: str | Path) -> Model:
    """`path` is a model file, or the run directory that holds one."""
    path = Path(path)
    stored = MODEL.load(path / "model.pt" if path.is_dir() else path)
    return Model(stored["classes"], stored["backbone"], stored["heads"])

"""Weights & Biases: one run a job, which keeps its id and its points across resumes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import wandb

from ksse.errors import KSSEError
from ksse.evaluation.predictions import PREDICTIONS
from ksse.runs.directory import RunDirectory
from ksse.runs.loggers import Logger
from ksse.runs.settings import flatten

_MODEL_FILES = ("model.pt", "backbone.pt")


@dataclass
class WandbLogger(Logger):
    project: str = "ksse"
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    save_model: bool = True

    def start(self, directory: RunDirectory) -> int:
        record = directory.record
        sweep = record["sweep"]["name"] if record["sweep"] else None
        name = directory.path.name
        try:
            self._run = wandb.init(
                id=record["id"],
                resume="allow",
                allow_val_change=True,  # the data may have moved since the last attempt
                name=f"{sweep}/{name}" if sweep else name,
                group=self.group or sweep,
                job_type=record["command"],
                config=flatten(record["config"], "."),
                project=self.project,
                entity=self.entity,
                tags=self.tags,
                mode=self.mode,
                dir=directory.path,
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except (wandb.Error, ValueError) as error:
            raise KSSEError(
                f"W&B could not start ({error}): run `wandb login`, or set logger.mode=offline"
            ) from error
        # Offline this is 0, so each attempt's folder holds the whole history.
        return self._run.step

    def log(self, point: int, metrics: Mapping[str, Any]) -> None:
        self._run.log(dict(metrics), step=point, commit=True)

    def publish(self, point: int, metrics: Mapping[str, Any], directory: RunDirectory) -> None:
        results, panels = directory.results or {}, {}
        if (directory.path / "predictions.pt").exists():
            panels = {"methods": _method_table(results), **_confusion_matrices(directory, results)}
        if solver := results.get("solver"):
            panels |= {
                f"solver/{name}": wandb.Histogram(
                    [value for value in solver[name] if value is not None]
                )
                for name in ("beta", "residual")
            }
        self.log(point, {**metrics, **panels})
        for name in _MODEL_FILES if self.save_model else ():
            if (model := directory.path / name).exists():
                artifact = wandb.Artifact(f"{model.stem}-{self._run.id}", type="model")
                artifact.add_file(str(model))
                self._run.log_artifact(artifact)

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


def _method_table(results: dict[str, Any]) -> wandb.Table:
    return wandb.Table(
        columns=["method", "split", "top1", "top1_low", "top1_high", "top5", "probe_difference"],
        data=[
            [name, split, s["top1"], *s["top1_interval"], s["top5"], s.get("probe_difference")]
            for name, method in results["methods"].items()
            for split in ("val", "test")
            if (s := method.get(split))
        ],
    )


def _confusion_matrices(directory: RunDirectory, results: dict[str, Any]) -> dict[str, Any]:
    """Of the first method. W&B's own helper lists empty cells too: a million for ImageNet."""
    classes, columns = results["data"]["classes"], ["Actual", "Predicted", "nPredictions"]
    charts = {}
    for split, stored in PREDICTIONS.load(directory.path / "predictions.pt").items():
        name, predicted = next(iter(stored["methods"].items()))
        pairs = zip(stored["labels"].tolist(), predicted["classes"][:, 0].tolist(), strict=True)
        cells = [[classes[a], classes[b], n] for (a, b), n in sorted(Counter(pairs).items())]
        charts[f"confusion/{split}"] = wandb.plot_table(
            "wandb/confusion_matrix/v1",
            wandb.Table(columns=list(columns), data=cells),
            fields={column: column for column in columns},
            string_fields={"title": f"{name} on {split}"},
        )
    return charts

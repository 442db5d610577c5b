"""What was run: the data, its counts, the backbone and the protocol of each condition."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from ksse.report.grid import Grid
from ksse.report.jobs import Job
from ksse.report.names import ReadableNames
from ksse.runs.settings import value_at

_SOURCES = {"Folder": "class folders", "Table": "table", "FeatureFile": "features"}
_VALIDATION = {
    "given": "given with the data",
    "held_out": "held out of the training data",
    "cross_validated": "cross-validated",
    "none": "none",
}
_PROTOCOLS = {
    "default": "default (scaled features)",
    "paper": "the paper's (raw features, frozen samples, AdamW)",
}


def what_was_run(grid: Grid, names: ReadableNames) -> dict[str, str]:
    """Facts by their titles. A fact on which the jobs differ lists each value."""
    jobs = grid.finished or grid.jobs
    data = [job.results["data"] for job in grid.finished]
    facts = {
        "Data": _listed(_data(job, names) for job in jobs),
        "Backbone": _listed(_backbone(job) for job in jobs),
        "Channels": _range(found.get("channels") for found in data),
        "Classes": _range(len(found["classes"]) for found in data),
        "Labelled samples": _range(found["labelled"] for found in data),
        "Unlabelled samples": _range(found.get("unlabelled") or None for found in data),
        "Validation samples": _range(_scored_on_validation(job) for job in grid.finished),
        "Validation split": _listed(_VALIDATION.get(found.get("validation")) for found in data),
        "Test samples": _range(value_at(found, "sizes.test") for found in data),
        "Protocol": _listed(_PROTOCOLS.get(value_at(job.config, "protocol.name")) for job in jobs),
        "Seeds": _listed((job.config.get("seed") for job in jobs), ", "),
        "ksse version": _listed(
            attempt["versions"]["ksse"] for job in jobs for attempt in job.record["attempts"]
        ),
    }
    return {title: text for title, text in facts.items() if text}


def _scored_on_validation(job: Job) -> int | None:
    """Cross-validation scores every fold, and so more samples than the split that it replaces."""
    scores = (job.scores(method, "val") for method in job.results["methods"])
    return next((found["count"] for found in scores if found), None)


def _data(job: Job, names: ReadableNames) -> str:
    kind = names.value("data._target_", value_at(job.config, "data._target_") or "")
    path = value_at(job.config, "data.path")
    return f"{PurePath(path).name} ({_SOURCES[kind]})" if path and kind in _SOURCES else kind


def _backbone(job: Job) -> str:
    if value_at(job.config, "data._target_") == "ksse.data.FeatureFile":
        return "none: the features came ready"
    settings = job.config.get("backbone") or {}
    parts = [settings.get("name") or settings.get("_target_")]
    if path := settings.get("weights_path"):
        parts = [settings.get("name"), f"weights from {PurePath(path).name}"]
    elif settings.get("pretrained") is False:
        parts.append("random weights")
    if size := settings.get("size"):
        parts.append(f"{size} px")
    return ", ".join(filter(None, parts))


def _listed(values: Iterable[Any], separator: str = "; ") -> str:
    return separator.join(dict.fromkeys(str(value) for value in values if value not in (None, "")))


def _range(counts: Iterable[int | None]) -> str:
    found = sorted({count for count in counts if count is not None})
    return " to ".join(f"{count:,}" for count in (found[:1] + found[1:][-1:]))

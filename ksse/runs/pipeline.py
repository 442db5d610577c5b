"""The main job: every method on the same features and labels, and the results side by side."""

from typing import Any

from torch import distributed

from ksse.data.backbone import with_weights
from ksse.evaluation.predictions import PREDICTIONS
from ksse.evaluation.scores import score
from ksse.features.sets import FeatureSets
from ksse.runs.methods import Method, Methods
from ksse.runs.model import Model
from ksse.runs.run import Run, Stored

PROBE = "linear_probe"


def evaluate(
    run: Run, sets: FeatureSets, chosen: dict[str, Method], test_reason: str | None
) -> None:
    """Score validation, save the model, and only then, given a reason, look at test."""
    methods = Methods(run, sets, chosen)
    names = list(chosen) if run.is_writer else methods.ksse_names  # other ranks only help to solve
    outcomes = {"val": {name: methods.predictions(name, "val") for name in names}}
    saved = [name for name in names if chosen[name].saved]
    if run.is_writer and saved and not (run.path / "model.pt").exists():
        heads = {name: methods.state(name) for name in saved}
        with run.timed("save"):
            backbone = sets.backbone and with_weights(sets.backbone)
            Model(sets.class_names, backbone, heads).save(run.path / "model.pt")
    if test_reason:
        outcomes["test"] = {name: methods.predictions(name, "test") for name in names}
    if distributed.is_initialized():
        distributed.barrier()  # no rank may still be reading a checkpoint when it is deleted
    if not run.is_writer:
        return

    results = {
        "data": _data_record(sets, len(methods.labelled_rows)),
        "test_reason": test_reason,
        "methods": {name: _method_record(name, sets, outcomes) for name in chosen},
        "solver": methods.solver_record(),
    }
    predictions = {
        split: {
            "labels": getattr(sets, split).labels,
            "methods": {name: outcome["predictions"] for name, outcome in by_method.items()},
        }
        for split, by_method in outcomes.items()
    }
    PREDICTIONS.save(run.path / "predictions.pt", predictions)
    run.write_results(results)
    # The model file and the predictions now hold what these bulky checkpoints did.
    run.discard("*.fit*.pt")
    run.discard("*.block-*.pt")


def _method_record(
    name: str, sets: FeatureSets, outcomes: dict[str, dict[str, Stored]]
) -> dict[str, Any]:
    record: dict[str, Any] = {}
    details: dict[str, Any] = {}
    for split, by_method in outcomes.items():
        ranked = {key: value["predictions"]["classes"].numpy() for key, value in by_method.items()}
        labels = getattr(sets, split).labels.numpy()
        probe = None if name == PROBE else ranked.get(PROBE)
        record[split] = score(ranked[name], labels, len(sets.class_names), probe)
        details |= by_method[name]["details"]
    return record | {"details": details}


def _data_record(sets: FeatureSets, labelled: int) -> dict[str, Any]:
    return {
        "classes": sets.class_names,
        "channels": sets.train.features.shape[1],
        "sizes": {split: len(getattr(sets, split)) for split in ("train", "val", "test")},
        "labelled": labelled,
        "unlabelled": 0 if sets.unlabelled is None else len(sets.unlabelled),
        "fingerprint": sets.fingerprint,
        "source_fingerprint": sets.source_fingerprint,
        "notes": sets.notes,
    }

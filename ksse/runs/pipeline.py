"""The main job, from features on: fit, validate, refit, test, save the model and the results."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from ksse.data.backbone import with_weights
from ksse.evaluation.plan import Plan, Training
from ksse.evaluation.predictions import PREDICTIONS, sample_table, voted_classes
from ksse.evaluation.scores import is_uneven, score
from ksse.runs.fits import Fits, cross_validated, learned_from
from ksse.runs.methods import Comparison
from ksse.runs.model import Model
from ksse.runs.run import STAGE, Run, Stored
from ksse.spreadsheet import write_csv

PROBE = "linear_probe"

Outcomes = dict[str, dict[str, Stored]]  # predictions and details, by split and method


def evaluate(run: Run, comparison: Comparison, test_reason: str | None) -> None:
    """Test is looked at only given a reason. A sweep's job without one fits each method once."""
    sets = comparison.sets
    # A stored run keeps the validation scores that it has, since a winner may be chosen on them.
    stored = filter(Path.exists, (run.stage_path(f"{name}.val") for name in comparison.methods))
    held_out = any("val" not in learned_from(STAGE.load(path)["value"]) for path in stored)
    plan = Plan.of(
        sets, comparison.seed, refit=not comparison.follows_paper, may_cross_validate=not held_out
    )
    # Other ranks only help to solve.
    names = list(comparison.methods) if run.is_writer else comparison.ksse_names
    fits, outcomes = Fits(run, comparison, plan.first), Outcomes()

    if plan.folds:
        folds = [Fits(run, comparison, fold) for fold in plan.folds]
        outcomes["val"] = {name: cross_validated(fits, folds, name) for name in names}
    elif plan.validation != "none":
        outcomes["val"] = {name: fits.predictions(name, "val") for name in names}
    solver = fits.solver_record()
    tuned = {name: outcome["details"] for name, outcome in outcomes.get("val", {}).items()}

    def moved_on(training: Training) -> Fits:
        return fits if training is fits.training else Fits(run, comparison, training, tuned)

    if test_reason:
        fits = moved_on(plan.for_test)
        outcomes["test"] = {name: fits.predictions(name, "test") for name in names}
    scored = fits.training
    if test_reason or not run.in_sweep:
        fits = moved_on(plan.for_model)
    _save_model(fits, [name for name in names if comparison.methods[name].saved])

    if distributed.is_initialized():
        distributed.barrier()  # no rank may still be reading a checkpoint when it is deleted
    if run.is_writer:
        predictions = _save_predictions(run, comparison, plan, outcomes)
        data = _data_record(comparison, plan, scored, fits.training, predictions)
        methods = {name: _method_record(name, comparison, predictions, outcomes) for name in names}
        run.write_results(
            {"data": data, "test_reason": test_reason, "methods": methods, "solver": solver}
        )
        # The model file and the predictions now hold what these bulky checkpoints did.
        run.discard("*fit[.-]*pt")
        run.discard("*.block-*.pt")


def _save_model(fits: Fits, names: list[str]) -> None:
    if not names or fits.saved_states():
        return
    heads, run, sets = {name: fits.state(name) for name in names}, fits.run, fits.comparison.sets
    if run.is_writer:
        with run.timed("save"):
            backbone = sets.backbone and with_weights(sets.backbone)
            Model(sets.class_names, backbone, heads).save(run.path / "model.pt")


def _save_predictions(
    run: Run, comparison: Comparison, plan: Plan, outcomes: Outcomes
) -> dict[str, Any]:
    sets, predictions = comparison.sets, {}
    for split, by_method in outcomes.items():
        rows = np.r_[sets.rows(split)]
        if split == "val" and plan.folds:
            rows = np.r_[tuple(fold.scored for fold in plan.folds)]
        predictions[split] = {
            "rows": torch.from_numpy(rows),
            "source_rows": torch.from_numpy(sets.source_rows[rows]),
            "labels": sets.labelled.labels[rows],
            "methods": {name: outcome["predictions"] for name, outcome in by_method.items()},
        }
    PREDICTIONS.save(run.path / "predictions.pt", predictions)
    write_csv(run.path / "predictions.csv", sample_table(sets, predictions))
    return predictions


def _method_record(
    name: str, comparison: Comparison, predictions: dict[str, Any], outcomes: Outcomes
) -> dict[str, Any]:
    record: dict[str, Any] = {}
    details: dict[str, Any] = {}
    for split, scored in predictions.items():
        methods, classes = scored["methods"], len(comparison.sets.class_names)
        probe = voted_classes(methods[PROBE]) if PROBE in methods and name != PROBE else None
        record[split] = score(
            voted_classes(methods[name]), scored["labels"].numpy(), classes, probe
        )
        details |= outcomes[split][name]["details"]
    return record | {"details": details}


def _data_record(
    comparison: Comparison,
    plan: Plan,
    scored: Training,
    saved: Training,
    predictions: dict[str, Any],
) -> dict[str, Any]:
    sets, frozen = comparison.sets, comparison.frozen_rows
    labelled, in_model = (
        len(np.r_[training.rows] if frozen is None else frozen) for training in (scored, saved)
    )
    notes = list(sets.notes)
    if plan.folds:
        notes.append(
            f"A validation split would hold only {sets.sizes['val']} samples, so validation scores "
            f"come from {len(plan.folds)}-fold cross-validation."
        )
    elif scored is not plan.first:
        notes.append(
            "Settings were chosen on a held-out validation split. Each method was then fitted "
            "again with that split included, before test was scored."
        )
    if saved is not scored:
        notes.append(
            "The scores are those of fits that had not seen the scored samples. The saved model "
            f"was fitted afterwards, on all {in_model:,} labels."
        )
    return {
        "classes": sets.class_names,
        "channels": sets.labelled.features.shape[1],
        "sizes": sets.sizes,
        "validation": plan.validation,
        "uneven": any(is_uneven(split["labels"].numpy()) for split in predictions.values()),
        "labelled": labelled,
        "model_labels": in_model,
        "unlabelled": 0 if sets.unlabelled is None else len(sets.unlabelled),
        "fingerprint": sets.fingerprint,
        "source_fingerprint": sets.source_fingerprint,
        "notes": notes,
    }

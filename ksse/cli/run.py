"""`ksse`: turn the main job's config into data and methods, and evaluate them."""

from functools import partial
from typing import Any

from ksse.cli.compose import build
from ksse.cli.jobs import run_job
from ksse.cli.wiring import build_methods
from ksse.data import Compute, FeatureSets, load_features
from ksse.errors import InputError
from ksse.runs.directory import RunDirectory
from ksse.runs.evaluation import evaluate
from ksse.runs.run import Run
from ksse.storage import Format

SPLIT = Format("ksse-split", 1)


def execute(config: dict[str, Any], run: Run) -> None:
    if config["test"] != "auto" and not isinstance(config["test"], bool):
        raise InputError(f"test must be auto, true or false, not {config['test']!r}")
    if run.in_sweep:
        _evaluate(config, run, "every_cell" if config["test"] is True else None)
    else:
        _evaluate(config, run, "run" if config["test"] else None)


def score_on_test(job: RunDirectory) -> None:
    """Add test scores to a finished job, from its saved fits, unless it has them."""
    if job.command != "run" or job.state != "finished":
        raise InputError(f"{job.path} is not a finished run, so it cannot be scored on test")
    if job.test_reason is None:
        run_job(job, partial(_evaluate, test_reason="winner"))


def load_dataset(config: dict[str, Any], validation_indices: Any = None) -> FeatureSets:
    return load_features(
        build(config["data"]),
        build(config["backbone"]),
        seed=config["seed"],
        validation_fraction=config["validation"]["fraction"],
        validation_limit=config["validation"]["limit"],
        validation_indices=validation_indices,
        labels_per_class=config.get("labels_per_class"),
        cache_dir=config["cache_dir"],
        compute=Compute(**config["extraction"]),
    )


def _evaluate(config: dict[str, Any], run: Run, test_reason: str | None) -> None:
    methods = build_methods(config, run)  # first: a mistyped setting should cost no extraction
    split = run.path / "split.json"
    with run.timed("features"):
        saved = SPLIT.load(split)["validation_indices"] if split.exists() else None
        sets = load_dataset(config, saved)
    run.check_data(sets.fingerprint, source=sets.origin)
    if run.is_writer and not split.exists():
        SPLIT.save(split, {"validation_indices": sets.validation_indices})
    evaluate(run, sets, methods, test_reason)

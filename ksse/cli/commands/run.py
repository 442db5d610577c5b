"""`ksse`: turn the main job's config into data and methods, and evaluate them."""

from typing import Any

from ksse.cli.compose import build_compute
from ksse.cli.inputs import build_backbone, build_source
from ksse.cli.wiring import build_methods
from ksse.devices import choose_device
from ksse.errors import InputError
from ksse.features.load import load_features
from ksse.features.sets import FeatureSets
from ksse.runs.directory import SPLIT
from ksse.runs.methods import BACKBONE_CLASSIFIER, BackboneClassifier, Comparison, Method
from ksse.runs.pipeline import evaluate
from ksse.runs.run import Run


def execute(config: dict[str, Any], run: Run) -> None:
    if config["test"] != "auto" and not isinstance(config["test"], bool):
        raise InputError(f"test must be auto, true or false, not {config['test']!r}")
    if run.in_sweep:
        evaluate_config(config, run, "every_cell" if config["test"] is True else None)
    else:
        evaluate_config(config, run, "run" if config["test"] else None)


def load_dataset(config: dict[str, Any], validation_indices: Any = None) -> FeatureSets:
    return load_features(
        build_source(config["data"]),
        build_backbone(config["backbone"]),
        seed=config["seed"],
        validation_fraction=config["validation"]["fraction"],
        validation_limit=config["validation"]["limit"],
        validation_indices=validation_indices,
        labels_per_class=config.get("labels_per_class"),
        cache_dir=config["cache_dir"],
        compute=build_compute(config),
    )


def evaluate_config(config: dict[str, Any], run: Run, test_reason: str | None) -> None:
    # First, so that a mistyped setting costs no extraction.
    methods, compute = build_methods(config, run), build_compute(config)
    device = choose_device(config["device"])
    split = run.path / "split.json"
    with run.timed("features"):
        saved = SPLIT.load(split)["validation_indices"] if split.exists() else None
        sets = load_dataset(config, saved)
    run.check_data(sets.fingerprint, source=sets.origin)
    if run.is_writer and not split.exists():
        SPLIT.save(split, {"validation_indices": sets.validation_indices})
    if config["methods"].get(BACKBONE_CLASSIFIER) == "auto" and (
        own := BackboneClassifier.of(sets, config["cache_dir"])
    ):
        methods[BACKBONE_CLASSIFIER] = Method(own, saved=False, settings=None)
    protocol = config["protocol"].get("name", "default")
    comparison = Comparison(methods, sets, config["seed"], device, compute.trainer, protocol)
    evaluate(run, comparison, test_reason)

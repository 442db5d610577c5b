"""`ksse`: turn the main job's config into data and methods, and evaluate them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ksse.cli import ranks
from ksse.cli.compose import build
from ksse.cli.jobs import run_job
from ksse.data import Compute, FeatureSets, load_features
from ksse.errors import InputError
from ksse.estimators.classifier import KSSEClassifier
from ksse.graph import Graph, read_qc
from ksse.runs.directory import RunDirectory
from ksse.runs.evaluation import evaluate
from ksse.runs.methods import Method
from ksse.runs.run import Run
from ksse.runs.tables import results_table
from ksse.storage import Format

SPLIT = Format("ksse-split", 1)

# The config's key for each of KSSEClassifier's parameters.
_KSSE_PARAMETERS = {
    "graph": {
        "size": "graph_size",
        "column_weight": "column_weight",
        "thawed_per_class": "thawed_per_class",
        "family": "graph",
        "path": "graph",
    },
    "solver": {
        "algorithm": "solver",
        "tol": "tol",
        "backend": "backend",
        "reuse_beta": "reuse_beta",
        "distributed": "distributed",
    },
    "protocol": {"name": "protocol", "penalty": "penalty", "recipe": "recipe"},
}


def execute(config: dict[str, Any], run: Run) -> None:
    if config["test"] not in ("auto", True, False):
        raise InputError(f"test must be auto, true or false, not {config['test']!r}")
    if run.in_sweep:
        _evaluate(config, run, "every_cell" if config["test"] is True else None)
    else:
        results = _evaluate(config, run, "run" if config["test"] else None)
        if run.is_writer:
            print(results_table(results))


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


def _evaluate(config: dict[str, Any], run: Run, test_reason: str | None) -> dict[str, Any]:
    if config["solver"]["distributed"] != ranks.under_torchrun():
        raise InputError(
            "solver.distributed=true and several ranks go together: "
            "torchrun --nproc-per-node N -m ksse solver.distributed=true"
        )
    methods = _methods(config, run)  # first, so that a mistyped setting costs no extraction
    split = run.path / "split.json"
    with run.timed("features"):
        saved = SPLIT.load(split)["validation_indices"] if split.exists() else None
        sets = load_dataset(config, saved)
    run.check_data(sets.fingerprint)
    if run.is_writer and not split.exists():
        SPLIT.save(split, {"validation_indices": sets.validation_indices})
    return evaluate(run, sets, methods, test_reason)


def _methods(config: dict[str, Any], run: Run) -> dict[str, Method]:
    """Shared settings are wired in here, not by interpolation: a saved config has none left."""
    ksse_parameters = _ksse_parameters(config, run)
    methods = {}
    for name, node in config["methods"].items():
        if node is None:
            continue
        estimator = build(node)
        if not (name.isidentifier() and hasattr(estimator, "predict_proba")):
            raise InputError(
                f"methods.{name} needs a plain name, and a _target_ with fit and predict_proba"
            )
        is_ksse = isinstance(estimator, KSSEClassifier)
        is_ours = type(estimator).__module__.startswith("ksse.")
        wired = {"random_state": config["seed"]}
        wired |= {"device": config["device"]} if is_ours else {}
        wired |= ksse_parameters if is_ksse else {}
        if hasattr(estimator, "get_params"):
            unset = estimator.get_params(deep=False).keys() - node.keys()
            estimator.set_params(**{key: wired[key] for key in wired.keys() & unset})
        saved = is_ksse or (is_ours and name in config["save_baselines"])
        methods[name] = Method(estimator, saved, None if is_ksse else [node, config["seed"]])
    if not methods:
        raise InputError("methods is empty: there is nothing to score")
    return methods


def _ksse_parameters(config: dict[str, Any], run: Run) -> dict[str, Any]:
    parameters = {"affinity": build(config["affinity"])}
    for group, names in _KSSE_PARAMETERS.items():
        for key, value in config[group].items():
            if key not in names:
                raise InputError(f"unknown key {group}.{key}; {group} has {', '.join(names)}")
            parameters[names[key]] = build(value) if isinstance(value, dict) else value
    if path := config["graph"].get("path"):
        parameters["graph"] = Graph.from_state(run.stage("graph", lambda: read_qc(path).state()))
    elif family := config["graph"].get("family"):
        parameters["graph"] = partial(_shared_graph, run, family, parameters["graph"])
    return parameters


def _shared_graph(run: Run, node: Any, family: Callable[..., Graph], **shape: int) -> Graph:
    def state() -> dict[str, Any]:
        graph = family(**shape)
        if not isinstance(graph, Graph):
            raise InputError(f"graph.family must return a ksse.Graph, not {type(graph).__name__}")
        return graph.state()

    key = [node, {name: int(value) for name, value in shape.items()}]
    return Graph.from_state(run.stage("graph", state, shared_by=key))

"""From the main job's config to its estimators.

Shared settings are wired in here and not by interpolation. A saved config is resolved, so an
override of it would otherwise reach nothing.
"""

from collections.abc import Callable
from typing import Any

from ksse.cli.compose import build
from ksse.data.digests import fingerprint
from ksse.errors import InputError
from ksse.estimators.base import FeatureClassifier
from ksse.estimators.classifier import KSSEClassifier
from ksse.graph import Graph, read_qc
from ksse.runs.methods import Method
from ksse.runs.run import Run, Stored

# KSSEClassifier's parameter for each key of the config.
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


def build_methods(config: dict[str, Any], run: Run) -> dict[str, Method]:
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
        is_ours = isinstance(estimator, FeatureClassifier)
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
        settings = dict(config[group])
        others = {key: settings.pop(key) for key in config[group] if key not in names}
        if settings.get("algorithm"):
            settings["algorithm"] = settings["algorithm"] | others
        elif others:
            raise InputError(f"unknown key {group}.{min(others)}; {group} has {', '.join(names)}")
        parameters |= {names[key]: value for key, value in build(settings).items()}
    if path := config["graph"].get("path"):
        parameters["graph"] = Graph.from_state(run.stage("graph", lambda: read_qc(path).state()))
    elif node := config["graph"].get("family"):
        parameters["graph"] = _shared_family(run, node, parameters["graph"])
    if node := config.get("surgery"):
        parameters["graph_transform"] = _as_stage(run, build({"seed": config["seed"]} | node))
    return parameters


def _shared_family(run: Run, node: Any, family: Callable[..., Graph]) -> Callable[..., Graph]:
    def shared(**shape: int) -> Graph:
        def construct() -> Stored:
            graph = family(**shape)
            if not isinstance(graph, Graph):
                raise InputError(f"graph.family must return a ksse.Graph, not {type(graph)}")
            return graph.state()

        key = [node, {name: int(value) for name, value in shape.items()}]
        return Graph.from_state(run.stage("graph", construct, shared_by=key))

    return shared


def _as_stage(run: Run, surgery: Callable[..., Any]) -> Callable[..., Any]:
    def staged(graph: Graph, features: Any, affinity: Any) -> tuple[Graph, Stored]:
        def operate() -> Stored:
            changed, record = surgery(graph, features, affinity)
            return {"graph": changed.state(), "record": record}

        key = [repr(surgery), repr(affinity), fingerprint(graph.edges(), features.cpu())]
        stored = run.stage("surgery", operate, shared_by=key)
        return Graph.from_state(stored["graph"]), stored["record"]

    return staged

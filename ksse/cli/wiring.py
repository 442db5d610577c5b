"""From the main job's config to its estimators.

Shared settings are wired in here and not by interpolation. A saved config is resolved, so an
override of it would otherwise reach nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ksse.arrays import whole_number
from ksse.cli.compose import build
from ksse.digests import fingerprint
from ksse.errors import InputError
from ksse.estimators.base import FeatureEstimator
from ksse.estimators.embedding.placement import build_graph, checked_graph
from ksse.estimators.embedding.settings import (
    EmbeddingSettings,
    changed_affinity,
    protocol_affinity,
)
from ksse.graph import Graph, read_qc
from ksse.graph.construction import restore_graph
from ksse.runs.methods import BACKBONE_CLASSIFIER, Method, is_shipped
from ksse.runs.run import Run, Stored
from ksse.torchrun import under_torchrun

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
    },
    "protocol": {"name": "protocol", "penalty": "penalty", "recipe": "recipe"},
}


def build_methods(config: dict[str, Any], run: Run) -> dict[str, Method]:
    seed = whole_number(config["seed"], "seed", minimum=0)
    ksse_parameters = _ksse_parameters(config, run)
    methods = {}
    for name, node in (config["methods"] or {}).items():
        if node is None or (name, node) == (BACKBONE_CLASSIFIER, "auto"):
            continue
        estimator = build(node) if isinstance(node, dict) else None
        if not (str(name).isidentifier() and hasattr(estimator, "predict_proba")):
            raise InputError(
                f"methods.{name} needs a plain name, and a _target_ with fit and predict_proba"
            )
        parts = [(estimator, node), *_nested_estimators(estimator, node)]
        for part, given in parts:
            wired: dict[str, Any] = {"random_state": seed}
            if isinstance(part, FeatureEstimator):
                wired |= {"device": config["device"], "backend": config["solver"]["backend"]}
            if isinstance(part, EmbeddingSettings):
                # Only the ranks' own KSSE methods are solved together.
                wired |= ksse_parameters | {"distributed": part is estimator and under_torchrun()}
            _set_and_check(part, {key: wired[key] for key in wired.keys() - given.keys()})
        saved = is_shipped(estimator) and name not in (config["unsaved_methods"] or [])
        on_graph = any(isinstance(part, EmbeddingSettings) for part, _ in parts)
        methods[name] = Method(estimator, saved, None if on_graph else node)
    if not methods:
        raise InputError("methods is empty: there is nothing to score")
    return methods


def _nested_estimators(estimator: Any, node: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """ksse's estimators inside a pipeline, each with the part of the config that made it."""
    nodes, found = list(_inner_nodes(node)), []
    for part in estimator.get_params().values() if hasattr(estimator, "get_params") else ():
        if isinstance(part, FeatureEstimator):
            own = [n for n in nodes if n["_target_"].endswith(f".{type(part).__name__}")]
            if own:
                nodes.remove(own[0])
                found.append((part, own[0]))
    return found


def _inner_nodes(node: Any) -> Iterator[dict[str, Any]]:
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict) and "_target_" in child:
            yield child
        if isinstance(child, dict | list):
            yield from _inner_nodes(child)


def _set_and_check(estimator: Any, parameters: dict[str, Any]) -> None:
    """Check all that can be checked without data."""
    if hasattr(estimator, "get_params"):
        accepted = estimator.get_params(deep=False).keys() & parameters.keys()
        estimator.set_params(**{key: parameters[key] for key in accepted})
    if hasattr(estimator, "check_settings"):
        estimator.check_settings()
    if isinstance(estimator, EmbeddingSettings):
        graph, size = estimator.graph, estimator.graph_size
        if size is not None or isinstance(graph, Graph):
            size = whole_number(getattr(graph, "size", size), "graph.size", minimum=3)
            build_graph(
                graph, size, estimator.column_weight, estimator.random_state, estimator.protocol
            )


def _ksse_parameters(config: dict[str, Any], run: Run) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for group, names in _KSSE_PARAMETERS.items():
        if not isinstance(config[group], dict):
            raise InputError(f"{group} must be a group of settings, not {config[group]!r}")
        settings = dict(config[group])
        others = {key: settings.pop(key) for key in config[group] if key not in names}
        if settings.get("algorithm"):
            settings["algorithm"] = settings["algorithm"] | others
        elif others:
            raise InputError(f"unknown key {group}.{min(others)}; {group} has {', '.join(names)}")
        parameters |= {names[key]: value for key, value in build(settings).items()}
    parameters["affinity"] = _affinity(config["affinity"], parameters.get("protocol", "default"))
    if path := config["graph"].get("path"):
        parameters["graph"] = _from_file(run, path)
    elif node := config["graph"].get("family"):
        parameters["graph"] = _shared_family(run, node, parameters["graph"])
    if node := config.get("surgery"):
        parameters["graph_transform"] = _as_stage(run, build({"seed": config["seed"]} | node))
    return parameters


def _affinity(node: Any, protocol: str) -> Any:
    """Without a `_target_`, the keys that are set change the protocol's own affinity."""
    if not isinstance(node, dict):
        return build(node)
    changes = {key: value for key, value in node.items() if value is not None}
    if "_target_" in changes:
        return build(changes)
    return changed_affinity(protocol_affinity(protocol), **changes) if changes else None


def _from_file(run: Run, path: str) -> Graph:
    """Kept once it has passed, so that a later attempt gets the same graph without the file."""

    def read() -> Stored:
        graph = read_qc(path)
        return checked_graph(graph, graph.size).state()

    return restore_graph(run.stage("graph", read, shared_by=path))


def _shared_family(run: Run, node: Any, family: Callable[..., Graph]) -> Callable[..., Graph]:
    def shared(**shape: int) -> Graph:
        def construct() -> Stored:
            graph = family(**shape)
            if not isinstance(graph, Graph):
                raise InputError(f"graph.family must return a ksse.Graph, not {type(graph)}")
            return graph.state()

        key = [node, {name: int(value) for name, value in shape.items()}]
        return restore_graph(run.stage("graph", construct, shared_by=key))

    return shared


def _as_stage(run: Run, surgery: Callable[..., Any]) -> Callable[..., Any]:
    def staged(graph: Graph, features: Any, affinity: Any) -> tuple[Graph, Stored]:
        def operate() -> Stored:
            changed, record = surgery(graph, features, affinity)
            return {"graph": changed.state(), "record": record}

        key = [repr(surgery), repr(affinity), fingerprint(graph.edges(), features.cpu())]
        stored = run.stage("surgery", operate, shared_by=key)
        return restore_graph(stored["graph"]), stored["record"]

    return staged

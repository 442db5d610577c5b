"""Bring the configs that earlier releases stored up to date, as they are read."""

from typing import Any

# Version 1 named these classes by the file that defined them.
_PUBLIC_TARGETS = {
    "ksse.analysis.surgery.Surgery": "ksse.analysis.Surgery",
    "ksse.data.views.unlabelled.UnlabelledFolder": "ksse.data.UnlabelledFolder",
    "ksse.estimators.baselines.LinearProbe": "ksse.LinearProbe",
    "ksse.estimators.baselines.WeightedKNN": "ksse.WeightedKNN",
    "ksse.runs.audit.design.Grid": "ksse.AuditGrid",
    "ksse.runs.loggers.Logger": "ksse.Logger",
    "ksse.runs.wandb_logger.WandbLogger": "ksse.WandbLogger",
}
# What version 1 did where its config does not say.
_FIRST_PREPROCESSING: dict[Any, dict[str, Any]] = {
    "ksse.data.Backbone": {"crop": None, "bit_depth": 16},
    "ksse.data.saved_backbone": {"bit_depth": 16},
}


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """A current config passes unchanged, because a config.yaml carries no version of its own."""
    renamed = {
        key: value if key == "notes" else _with_public_targets(value)
        for key, value in config.items()
    }
    target = (renamed.get("backbone") or {}).get("_target_")
    if "device" not in config and target in _FIRST_PREPROCESSING:
        renamed["backbone"] = _FIRST_PREPROCESSING[target] | renamed["backbone"]
    return {"device": "auto", "trainer": {}} | renamed


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {"groups": {}, "derived": {}, "environment": {}}
    return added | record | {"config": upgrade_config(record["config"])}


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    jobs = [job | {"record": upgrade_record(job["record"])} for job in plan["jobs"]]
    return plan | {"jobs": jobs}


def _with_public_targets(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_public_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _PUBLIC_TARGETS.get(value, value) if key == "_target_" else _with_public_targets(value)
        for key, value in node.items()
    }

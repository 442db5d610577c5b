"""Which keys of a config decide a result, and the axes on which a set of jobs differs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SEED = "seed"
# These say what the task is. Scores under different values are not ranked against each other.
CONDITIONS = ("data", "backbone", "labels_per_class", "validation")
# How a run is computed, as opposed to what it computes.
MACHINE_KEY = re.compile(
    r"cache_dir|device|(solver\.)?backend|extraction\..*|compute\.(accelerator|workers)"
    r"|logger\.(mode|save_model|project|entity|timeout)"
)
_WITHOUT_EFFECT = ("logger", "notes")
# An interpolation that gives each job another value, though their settings are the same.
_PER_JOB = re.compile(r"\$\{(now:|hydra[:.](job\.|run\.|sweep\.|runtime\.output_dir))")
_FROM_OUTSIDE = re.compile(r"oc\.env:|runtime\.cwd")
Record = dict[str, Any]  # a run.json


def flatten(nested: Mapping[str, Any], separator: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            inner = flatten(value, separator)
            flat |= {f"{key}{separator}{name}": leaf for name, leaf in inner.items()}
        else:
            flat[str(key)] = value
    return flat


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")


def is_condition(key: str) -> bool:
    return any(is_within(key, section) for section in CONDITIONS)


def value_at(config: Any, key: str) -> Any:
    for name in key.split("."):
        if isinstance(config, list) and name.isdecimal() and int(name) < len(config):
            config = config[int(name)]
        else:
            config = config.get(name) if isinstance(config, dict) else None
    return config


def interpolations(unresolved: Mapping[str, Any]) -> dict[str, str]:
    """The keys whose values follow from other settings or from the job, with their expressions."""
    return {
        key: value
        for key, value in flatten(unresolved, ".").items()
        if isinstance(value, str) and "${" in value and not _FROM_OUTSIDE.search(value)
    }


def identity(record: Record, axes: Iterable[str]) -> str:
    """Equal for two jobs exactly when one's results can stand for the other's."""
    per_job = {key: text for key, text in record["derived"].items() if _PER_JOB.search(text)}
    swept = {key: value_at(record["config"], key) for key in axes if not _has_effect(key)}
    return _comparable([record["command"], _settings(record) | per_job, swept])


def common_choices(
    records: Sequence[Record], choices: Sequence[Mapping[str, str]]
) -> list[dict[str, str]]:
    """Each job's value on every axis of any job, and on every other setting in which they differ.

    Jobs that were launched apart can then be told from each other by their choices alone.
    """
    keys = list(dict.fromkeys(key for chosen in choices for key in chosen))
    for group in dict.fromkeys(group for record in records for group in record["groups"]):
        options = {record["groups"][group] for record in records if group in record["groups"]}
        if len(options) > 1 and group not in (*keys, "experiment", *_WITHOUT_EFFECT):
            keys.append(group)
    columns = {key: _labels(key, records, choices) for key in keys}
    settings = [_settings(record) | record["derived"] for record in records]
    leaves = dict.fromkeys(key for flat in settings for key in flat if _has_effect(key))
    for leaf in sorted(leaves, key=lambda key: key.count(".")):
        owners = [columns[key] for key in columns if is_within(leaf, key) or key == "experiment"]
        labels = [tuple(column[job] for column in owners) for job in range(len(records))]
        values = [_comparable(flat.get(leaf)) for flat in settings]
        if leaf not in columns and len(set(zip(labels, values, strict=True))) > len(set(labels)):
            columns[leaf] = _labels(leaf, records, choices)
    return [{key: columns[key][job] for key in columns} for job in range(len(records))]


def _has_effect(key: str) -> bool:
    return not MACHINE_KEY.fullmatch(key) and key.partition(".")[0] not in _WITHOUT_EFFECT


def _settings(record: Record) -> dict[str, Any]:
    flat = flatten(record["config"], ".")
    return {key: value for key, value in flat.items() if value is not None and _has_effect(key)}


def _comparable(value: Any) -> str:
    """Text that is the same for 1 and 1.0."""
    plain = json.loads(json.dumps(value), parse_int=lambda n: float(n) if len(n) < 16 else n)
    return json.dumps(plain, sort_keys=True)


def _labels(key: str, records: Sequence[Record], choices: Sequence[Mapping[str, str]]) -> list[str]:
    """One label for each value: what was typed for it first, unless that names another value."""
    values = [value_at(record["config"], key) for record in records]
    typed = [_typed(key, record, chosen) for record, chosen in zip(records, choices, strict=True)]
    is_group = any(key in record["groups"] for record in records)
    known: dict[str, str] = {}
    for value, label in zip(values, typed, strict=True):
        if label is not None and (is_group or label not in known.values()):
            known.setdefault(_comparable(value), label)
    return [
        label if is_group and label is not None else known.get(_comparable(value), _text(value))
        for value, label in zip(values, typed, strict=True)
    ]


def _typed(key: str, record: Record, choices: Mapping[str, str]) -> str | None:
    pairs = (override.lstrip("+").partition("=") for override in record["overrides"])
    overrides = {name: value.strip("'\"") for name, _, value in pairs if "${" not in value}
    return (overrides | record["groups"] | dict(choices)).get(key)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

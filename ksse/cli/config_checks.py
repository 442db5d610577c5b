"""Mistakes in a config, each told in one line."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import yaml
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue

from ksse.errors import InputError
from ksse.resources import shipped_directory
from ksse.runs.directory import read_config
from ksse.runs.settings import flatten, value_at

_NAMES_A_KEY = re.compile(r"api_?key\"?[=:]|logger\.key=", re.IGNORECASE)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_OPEN_SECTIONS = ("methods", "notes", "trainer")
_REMOVABLE = ("experiment", "logger", "notes", "surgery")


def refuse_secrets(settings: Any) -> None:
    """Configs and command lines are saved with a run, and W&B uploads both."""
    text, secret = json.dumps(settings), os.environ.get("WANDB_API_KEY")
    if _NAMES_A_KEY.search(text) or (secret and secret in text):
        raise InputError(
            "an API key in the settings would be saved with the run: "
            "use `wandb login`, or export WANDB_API_KEY before starting ksse"
        )


def refuse_unknown_keys(command: str, config: dict[str, Any]) -> None:
    """Hydra checks the command line's keys, but lets a file or a `+` add any, to no effect."""
    known = _declared(command)
    for key, value in config.items():
        if key == "experiment":
            raise InputError("an experiment's file must begin with `# @package _global_`")
        if key not in known:
            raise InputError(_no_such_key(key, known, f"a key of your own goes in notes.{key}"))
        section = known[key]
        if not isinstance(section, dict) or key in _OPEN_SECTIONS or "_target_" in section:
            continue
        if not isinstance(value, dict):
            raise InputError(f"{key} holds the keys {', '.join(section)}; it cannot be {value!r}")
        if unknown := value.keys() - section.keys():
            names = [f"{key}.{name}" for name in section]
            advice = f"it has {', '.join(names)}"
            raise InputError(_no_such_key(f"{key}.{min(unknown)}", names, advice))


def refuse_deletions(command: str, overrides: Sequence[str]) -> None:
    needed = flatten(_declared(command), ".").keys() | _declared(command).keys()
    for key in (line[1:].partition("=")[0] for line in overrides if line.startswith("~")):
        if key in needed and key not in _REMOVABLE and not key.startswith("methods."):
            raise InputError(f"~{key} removes a key that ksse needs: give it a value instead")


def with_lists(config: dict[str, Any]) -> dict[str, Any]:
    """A single value where the shipped configs hold a list is a list of one."""
    for key in _list_keys():
        section, _, name = key.rpartition(".")
        node = value_at(config, section) if section else config
        if isinstance(node, dict) and not isinstance(node.get(name), list | dict | None):
            node[name] = [node[name]]
    return config


def explain(error: Exception, command: str, overrides: Sequence[str], loader: Any) -> str:
    """Hydra's and OmegaConf's errors, which run to several paragraphs, as one sentence."""
    message = str(error).partition("Config search path")[0].partition("See https")[0]
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required: add {error.full_key}=VALUE"
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        if re.fullmatch("hydra/launcher/(joblib|submitit_(local|slurm))", error.missing_cfg_file):
            return "that launcher is not installed: pip install 'ksse[launchers]'"
        options = f"; choose from {', '.join(error.options)}" if error.options else ""
        return f"there is no config {error.missing_cfg_file}{options}"
    if unknown := re.match(r"Could not override '(.*?)'", message):
        return _explain_override(unknown[1], command, overrides, loader)
    if "Ambiguous value for argument" in message:
        return f"{message.splitlines()[0]}: add -m to sweep, or write a list as [a,b]"
    return f"bad config: {message} {error.__cause__ or ''}"


def _explain_override(key: str, command: str, overrides: Sequence[str], loader: Any) -> str:
    if key == "data.path":
        return "data.path needs a source that has one, such as data=folder or data=features"
    choices = [
        override
        for override in overrides
        for group, _, option in [override.partition("=")]
        if group in _declared(command) and option in loader.get_group_options(group)
    ]
    known: Any = OmegaConf.to_container(
        loader.load_configuration(command, choices, RunMode.MULTIRUN)
    )
    advice = "`--cfg job` lists the keys"
    if key.startswith(
        ("methods.", "notes.", "trainer.", "backbone.", "graph.family.", "affinity.")
    ):
        advice += f", and +{key}=VALUE adds one"
    return _no_such_key(key, {*known, *flatten(known, ".")} - {key}, advice)


def _no_such_key(key: str, known: Iterable[str], advice: str) -> str:
    section, _, name = key.rpartition(".")
    keys = sorted(known)
    # Compared whole, any two keys of one section would look alike.
    siblings = {k.rpartition(".")[2]: k for k in keys if k.rpartition(".")[0] == section}
    close = [siblings[n] for n in difflib.get_close_matches(name, siblings, n=1, cutoff=0.7)]
    if not siblings:
        close = difflib.get_close_matches(key, keys, n=1, cutoff=0.75)
    close = close or [k for k in keys if k.endswith(f".{name}") and not section]
    return f"the config has no key {key}: " + (f"did you mean {close[0]}?" if close else advice)


@cache
def _list_keys() -> set[str]:
    configs, keys = shipped_directory("configs"), set()
    for path in [*configs.glob("*.yaml"), *configs.glob("*/*.yaml")]:
        prefix = "" if path.parent == configs else f"{path.parent.name}."
        settings = flatten(yaml.load(path.read_bytes(), _YAML_LOADER), ".")
        keys |= {prefix + key for key, value in settings.items() if isinstance(value, list)}
    return keys


@cache
def _declared(name: str) -> dict[str, Any]:
    """A shipped primary config's own keys. Those of a group's option are its target's to check."""
    declared = read_config(shipped_directory("configs") / f"{name}.yaml")
    for entry in declared.pop("defaults", []):
        if isinstance(entry, dict):
            declared |= dict.fromkeys(entry)
        elif entry != "_self_":
            declared = _declared(entry) | declared
    return declared

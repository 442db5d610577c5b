"""From a command line to plain, resolved configs, and from those to objects."""

import argparse
import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ksse.cli.arguments import absolute_paths, parse_arguments
from ksse.cli.config_checks import explain, refuse_unknown_keys, with_lists
from ksse.cli.config_files import register_file_source
from ksse.cli.introspection import answer_question
from ksse.errors import InputError, KSSEError
from ksse.resources import shipped_directory
from ksse.runs.directory import command_of, fresh_run, read_config

_OPTIONAL_GROUPS = ("experiment", "logger", "surgery")


@contextmanager
def hydra_session(
    command: str, config_dir: str | None = None, overrides: Sequence[str] = ()
) -> Iterator[Any]:
    """Yield Hydra's config loader. Mistakes in a config leave as one-line errors."""
    register_file_source()
    with initialize_config_dir(str(shipped_directory("configs")), command, version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise InputError(f"the config directory {config_dir} does not exist")
            search_path = loader.get_search_path()
            user = f"file://{Path(config_dir).absolute()}"
            # First, so that a user's file is not hidden by a shipped one of the same name.
            search_path.prepend("command-line", user, SearchPathQuery(provider="main"))
            loader.repository.initialize_sources(search_path)  # type: ignore[attr-defined]
        try:
            yield loader
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(explain(error, command, overrides, loader)) from error
        finally:
            HydraConfig.instance().cfg = None


def primary_config(command: str, arguments: argparse.Namespace) -> str:
    """The name of the config to compose. A saved one is registered under a name of its own."""
    if not arguments.saved:
        return arguments.config_name
    path = Path(arguments.saved)
    if (path / "sweep.json").exists():
        raise InputError(f"{path} is a sweep: start from one of its jobs, such as {path / '0'}")
    path = path / "config.yaml" if path.is_dir() else path
    saved = read_config(path)
    if command not in (made_by := command_of(saved), "extract"):
        advice = fresh_run(made_by, arguments.saved)
        raise InputError(f"{arguments.saved} was made by another command: use `{advice}`")
    configs = shipped_directory("configs")
    groups = [path.name for path in configs.iterdir() if path.is_dir() and path.name != "hydra"]
    # A group chosen on the command line replaces what was saved; it is not merged into it.
    chosen = {line.partition("=")[0].lstrip("~") for line in arguments.overrides} & set(groups)
    kept = {key: value for key, value in saved.items() if key not in chosen}
    defaults = ["base", "_self_", *({group: None} for group in groups if group != "logger")]
    ConfigStore.instance().store("ksse_saved", {"defaults": defaults, **kept})
    return "ksse_saved"


def without_null_groups(overrides: list[str]) -> list[str]:
    """Hydra removes a group with `~group`, which a sweep cannot list beside other options."""
    removals = {f"{group}=null": f"~{group}" for group in _OPTIONAL_GROUPS}
    return [removals.get(override, override) for override in overrides]


def unresolved(composed: DictConfig) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(composed, resolve=False)
    return {key: value for key, value in plain.items() if key != "hydra"}


def job_environment(composed: DictConfig) -> dict[str, str]:
    HydraConfig.instance().set_config(composed)
    return {str(name): str(value) for name, value in composed.hydra.job.env_set.items()}


def resolved(composed: DictConfig) -> dict[str, Any]:
    """The job's settings as plain values, with paths that hold from any working directory."""
    with env_override(job_environment(composed)):
        job = copy.deepcopy(composed)
        OmegaConf.set_struct(job, False)
        del job["hydra"]
        config: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
    return with_lists(absolute_paths(config))


def compose(command: str, argv: list[str]) -> dict[str, Any]:
    """The config of a subcommand that needs no run directory."""
    arguments = parse_arguments(command, argv)
    if arguments.multirun:
        raise InputError(f"`ksse {command}` does not sweep: run it once for each value")
    overrides = without_null_groups(arguments.overrides)
    with hydra_session(command, arguments.config_dir, overrides) as loader:
        name = primary_config(command, arguments)
        if answer_question(arguments, name, overrides):
            raise SystemExit(0)
        composed = loader.load_configuration(name, overrides, RunMode.RUN)
        config = resolved(composed)
        os.environ.update(job_environment(composed))
    if name == command:  # a saved run's config also holds keys that only a run needs
        refuse_unknown_keys(command, config)
    return config


def build(node: Any, **extra: Any) -> Any:
    """Instantiate every `_target_` in a plain config. `extra` goes to the outermost one."""
    try:
        if extra:
            return instantiate(node, _convert_="all", _partial_=True)(**extra)
        return instantiate(node, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, KSSEError):
            raise cause from None
        message = str(error).splitlines()[0].removesuffix(":").split(", set env var")[0]
        if isinstance(cause, ImportError):
            # The module may be there, and fail on an import of its own.
            advice = "is its module installed, or on PYTHONPATH?"
            raise InputError(f"{message} ({cause.__cause__ or cause}): {advice}") from error
        raise InputError(f"{message}: {cause}") from error


def build_compute(config: dict[str, Any], section: str = "extraction") -> Any:
    """A section of hardware keys, with the `device` and `trainer` that all stages share."""
    shared = {"device": config["device"], "trainer": config["trainer"]}
    return build({"_target_": "ksse.data.Compute", **config[section], **shared})

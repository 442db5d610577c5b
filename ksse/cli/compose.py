"""From a command line to plain, resolved configs, and from those to objects."""

import argparse
import copy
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
from hydra.errors import HydraException, InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ksse.cli.arguments import absolute_paths, parse_arguments
from ksse.cli.config_checks import explain, refuse_unknown_keys
from ksse.errors import InputError, KSSEError
from ksse.resources import shipped_directory
from ksse.runs.directory import RunDirectory, read_config


@contextmanager
def hydra_session(
    command: str, config_dir: str | None = None, overrides: Sequence[str] = ()
) -> Iterator[Any]:
    """Yield Hydra's config loader. Mistakes in a config leave as one-line errors."""
    with initialize_config_dir(str(shipped_directory("configs")), command, version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise InputError(f"the config directory {config_dir} does not exist")
            search_path = loader.get_search_path()
            user = f"file://{Path(config_dir).absolute()}"
            search_path.prepend("command-line", user, SearchPathQuery(provider="schema"))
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
    if (source := RunDirectory(path.parent)).exists and command not in (source.command, "extract"):
        raise InputError(f"{source.path} was made by another command: use `{source.fresh_run}`")
    saved = read_config(path)
    configs = shipped_directory("configs")
    groups = [path.name for path in configs.iterdir() if path.is_dir() and path.name != "hydra"]
    # A group chosen on the command line replaces what was saved; it is not merged into it.
    chosen = {override.partition("=")[0] for override in arguments.overrides} & set(groups)
    kept = {key: value for key, value in saved.items() if key not in chosen}
    defaults = ["base", "_self_", *({group: None} for group in groups if group != "logger")]
    ConfigStore.instance().store("ksse_saved", {"defaults": defaults, **kept})
    return "ksse_saved"


def resolved(composed: DictConfig) -> dict[str, Any]:
    """The job's settings as plain values, with paths that hold from any working directory."""
    HydraConfig.instance().set_config(composed)
    job = copy.deepcopy(composed)
    OmegaConf.set_struct(job, False)
    del job["hydra"]
    return absolute_paths(OmegaConf.to_container(job, resolve=True, throw_on_missing=True))


def compose(command: str, argv: list[str]) -> dict[str, Any]:
    """The config of a subcommand that needs no run directory."""
    arguments = parse_arguments(command, argv)
    if arguments.multirun:
        raise InputError(f"`ksse {command}` does not sweep: run it once for each value")
    with hydra_session(command, arguments.config_dir, arguments.overrides) as loader:
        name = primary_config(command, arguments)
        composed = loader.load_configuration(name, arguments.overrides, RunMode.RUN)
        if arguments.cfg:
            show(composed, arguments)
            raise SystemExit(0)
        config = resolved(composed)
    if name == command:  # a saved run's config also holds keys that only a run needs
        refuse_unknown_keys(command, config)
    return config


def show(composed: DictConfig, arguments: argparse.Namespace) -> None:
    HydraConfig.instance().set_config(composed)
    keys = [str(key) for key in composed if (key == "hydra") == (arguments.cfg == "hydra")]
    shown = composed if arguments.cfg == "all" else OmegaConf.masked_copy(composed, keys)
    print(OmegaConf.to_yaml(shown, resolve=arguments.resolve), end="")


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

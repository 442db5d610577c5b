"""From a command line to plain, resolved configs, and from those to objects."""

import argparse
import copy
import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException, MissingConfigException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ksse.cli.main import SUBCOMMANDS
from ksse.errors import InputError, KSSEError
from ksse.resources import shipped_directory
from ksse.runs.directory import read_config
from ksse.runs.loggers import flatten

_PATH_KEY = re.compile(r"path|.*_(path|dir|file)")
_KEY_OF_AN_ACCOUNT = re.compile(r"(.*[._])?api_?key|logger\.key", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse_arguments(command: str, argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ksse" if command == "run" else f"ksse {command}",
        description=SUBCOMMANDS.get(command),
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    parser.add_argument("--from", dest="saved", metavar="RUN", help="start from a saved config")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", help="your own configs")
    parser.add_argument("-cn", "--config-name", default=command, help="the primary config")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print it and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...}")
    arguments = parser.parse_intermixed_args(argv)
    for word in arguments.overrides:
        if "=" not in word and not word.startswith("~"):
            parser.error(f"{word!r} is neither a command nor a key=value setting")
    arguments.overrides = [_quoted_if_path(override) for override in arguments.overrides]
    if arguments.config_dir and not arguments.saved:
        # Hydra's own way to reuse a config: --config-path RUN --config-name config.
        named = Path(arguments.config_dir, arguments.config_name).with_suffix(".yaml")
        if named.name == "config.yaml" and named.with_name("run.json").exists():
            arguments.saved = named
    return arguments


def _quoted_if_path(override: str) -> str:
    """Hydra's grammar refuses accents, brackets and more in a bare value; paths have them."""
    key, _, value = override.partition("=")
    if not _PATH_KEY.fullmatch(key.rpartition(".")[2].lstrip("+")) and not key.endswith(".dir"):
        return override
    if value in ("", "null") or value[0] in "'\"" or "${" in value:
        return override
    alternatives = [value] if os.path.lexists(value) else value.split(",")
    return f"{key}=" + ",".join("'" + path.replace("'", r"\'") + "'" for path in alternatives)


@contextmanager
def hydra_session(command: str, config_dir: str | None = None) -> Iterator[Any]:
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
            raise InputError(_explain(error, command, loader)) from error
        finally:
            HydraConfig.instance().cfg = None


def primary_config(arguments: argparse.Namespace) -> str:
    """The name of the config to compose. A saved one is registered under a name of its own."""
    if not arguments.saved:
        return arguments.config_name
    path = Path(arguments.saved)
    saved = read_config(path / "config.yaml" if path.is_dir() else path)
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
    config = absolute_paths(OmegaConf.to_container(job, resolve=True, throw_on_missing=True))
    secret = os.environ.get("WANDB_API_KEY")
    for key, value in flatten(config, ".").items():
        if _KEY_OF_AN_ACCOUNT.fullmatch(key) or (secret and value == secret):
            raise InputError(
                f"{key} would save a key in the run: use `wandb login` or WANDB_API_KEY instead"
            )
    return config


def absolute_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: absolute_paths(inner, str(name)) for name, inner in value.items()}
    if _PATH_KEY.fullmatch(key) and type(value) in (str, int):
        return os.path.abspath(Path(str(value)).expanduser())  # noqa: PTH100 (keeps links)
    return value


def compose(command: str, argv: list[str]) -> dict[str, Any]:
    """The config of a subcommand that needs no run directory."""
    arguments = parse_arguments(command, argv)
    if arguments.multirun:
        raise InputError(f"`ksse {command}` does not sweep: run it once for each value")
    with hydra_session(command, arguments.config_dir) as loader:
        name = primary_config(arguments)
        composed = loader.load_configuration(name, arguments.overrides, RunMode.RUN)
        if arguments.cfg:
            show(composed, arguments)
            raise SystemExit(0)
        return resolved(composed)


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
            raise InputError(f"{message}: is its module installed, or on PYTHONPATH?") from error
        raise InputError(f"{message}: {cause}") from error


def _explain(error: Exception, command: str, loader: Any) -> str:
    message = str(error).partition("Config search path")[0].partition("See https")[0]
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required: add {error.full_key}=VALUE"
    if isinstance(error, MissingConfigException) and error.options:
        return (
            f"there is no config {error.missing_cfg_file}; choose from {', '.join(error.options)}"
        )
    if unknown := re.match(r"Could not override '(.*?)'", message):
        defaults = loader.load_configuration(command, [], RunMode.MULTIRUN)
        known = OmegaConf.to_container(defaults)
        keys = {*known, *flatten(known, "."), "data.path"} - {unknown[1]}  # type: ignore[misc,arg-type]
        close = difflib.get_close_matches(unknown[1], keys, n=1, cutoff=0.75)
        advice = f"did you mean {close[0]}?" if close else "`--cfg job` lists the keys"
        return f"the config has no key {unknown[1]}: {advice}"
    if "Ambiguous value for argument" in message:
        return f"{message.splitlines()[0]}: add -m to sweep, or write a list as [a,b]"
    return f"bad config: {message} {error.__cause__ or ''}"

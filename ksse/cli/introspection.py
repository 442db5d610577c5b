"""Hydra's options that print something and run nothing: --cfg, --info and shell completion."""

import argparse
import os
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from ksse.cli.arguments import CONFIG_COMMANDS, SUBCOMMANDS
from ksse.errors import InputError

_ABSENT = object()


def answer_question(arguments: argparse.Namespace, name: str, overrides: list[str]) -> bool:
    """Within a Hydra session. Returns whether the command line asked for any of these."""
    hydra: Any = GlobalHydra.instance().hydra
    if arguments.shell_completion:
        _complete(hydra, name, overrides)
    elif arguments.info:
        hydra.show_info(arguments.info, name, overrides, RunMode.MULTIRUN)
    elif arguments.cfg:
        _show(hydra.config_loader.load_configuration(name, overrides, RunMode.MULTIRUN), arguments)
    return bool(arguments.shell_completion or arguments.info or arguments.cfg)


def _show(composed: DictConfig, arguments: argparse.Namespace) -> None:
    with flag_override(composed.hydra, "readonly", False):
        composed.hydra.runtime.output_dir = "${hydra.run.dir}"
    HydraConfig.instance().set_config(composed)
    keys = [str(key) for key in composed if (key == "hydra") == (arguments.cfg == "hydra")]
    shown = composed if arguments.cfg == "all" else OmegaConf.masked_copy(composed, keys)
    if arguments.package not in (None, "_global_"):
        shown = OmegaConf.select(shown, arguments.package, default=_ABSENT)
        if shown is _ABSENT:
            raise InputError(f"the config has no key {arguments.package}")
        if not OmegaConf.is_config(shown):
            print("null" if shown is None else shown)
            return
        print(f"# @package {arguments.package}")
    print(OmegaConf.to_yaml(shown, resolve=arguments.resolve), end="")


def _complete(hydra: Any, name: str, request: list[str]) -> None:
    """Hydra completes keys and options. It knows nothing of subcommands, or of --from."""
    line = os.environ.get("COMP_LINE")
    if line is not None and any(word.startswith("query=") for word in request):
        program, *words = line.split()
        current = "" if line.endswith(" ") or not words else words.pop()
        if not words and (commands := [c for c in SUBCOMMANDS if c.startswith(current)]):
            print(" ".join(commands))
        if words and words[0] in SUBCOMMANDS:
            name = words[0]
        if current.startswith("-") or (name in SUBCOMMANDS and name not in CONFIG_COMMANDS):
            return  # the shell completes file names
        settings = [word for word in words if "=" in word and not word.startswith("-")]
        os.environ["COMP_LINE"] = " ".join([program, "-m", *settings, current])
    try:
        hydra.shell_completion(name, request)
    except ValueError as error:
        raise InputError(f'{error}; try eval "$(ksse -sc install=bash)"') from error

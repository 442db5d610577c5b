"""The command line of the commands that take Hydra's overrides."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ksse.errors import InputError

SUBCOMMANDS = {
    "extract": "cache a data set's features, on all GPUs if asked",
    "resume": "continue a run or a sweep from its directory",
    "report": "write a run's or a sweep's report; score the winner on test",
    "predict": "classify images with a saved model",
    "embed": "write the embedding of images under a saved model",
    "cache": "list the feature cache, or prune it",
    "audit": "test the paper's claims on a data set",
    "diagnose": "show the cycles, frustration and Bethe quantities of a run or a graph",
    "pretrain": "learn a backbone without labels",
    "doctor": "print versions and devices, and check each back end",
}

# These have an `execute(config, run)`, a run directory, and can sweep and resume.
JOB_COMMANDS = ("run", "audit", "pretrain")
CONFIG_COMMANDS = (*JOB_COMMANDS, "extract")
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_HYDRA_LISTS = ("hydra.searchpath", "hydra.job.env_copy", "hydra.launcher.setup")
_SWEEP_FUNCTION = re.compile(r"(choice|sort|shuffle)\((.*)\)")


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
    parser.add_argument("-r", "--run", dest="multirun", action="store_false", help="run once")
    parser.add_argument("--from", dest="saved", metavar="RUN", help="start from a saved config")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", help="your own configs")
    parser.add_argument("-cn", "--config-name", default=command, help="the primary config")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print it and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...}")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg: print this part")
    parser.add_argument("-i", "--info", nargs="?", const="all", help=", ".join(_INFO))
    parser.add_argument("-sc", "--shell-completion", action="store_true", help="install=bash")
    if command == "run" and "WANDB_SWEEP_ID" in os.environ:
        argv = _from_wandb_agent(argv, parser)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.info and "=" in arguments.info:  # a setting that follows a bare --info
        arguments.overrides.insert(0, arguments.info)
        arguments.info = "all"
    if arguments.info not in (None, *_INFO):
        parser.error(f"--info takes one of {', '.join(_INFO)}")
    if (arguments.package or arguments.resolve) and not arguments.cfg:
        parser.error("--package and --resolve go with --cfg")
    for word in arguments.overrides:
        if "=" not in word and not word.startswith("~"):
            parser.error(f"{word!r} is neither a command nor a key=value setting")
    arguments.overrides = [in_hydras_grammar(override) for override in arguments.overrides]
    if command == "run":  # many Hydra programs need the +, and here the group is already listed
        arguments.overrides = [re.sub(r"^\+(?=experiment=)", "", o) for o in arguments.overrides]
    if arguments.config_dir and not arguments.saved:
        # Hydra's own way to reuse a config: --config-path RUN --config-name config.
        named = Path(arguments.config_dir, arguments.config_name).with_suffix(".yaml")
        if named.name == "config.yaml" and named.with_name("run.json").exists():
            arguments.saved = named
    return arguments


def _from_wandb_agent(argv: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """An agent writes --key=value and None. Its runs are a sweep, so they leave test alone."""
    _, unknown = parser.parse_known_intermixed_args(argv)
    words = [word.removeprefix("--") if word in unknown else word for word in argv]
    words = [re.sub("=None$", "=null", word) for word in words]
    given = {word.partition("=")[0].lstrip("+~") for word in words}
    defaults = {"logger": "wandb", "test": "false"}
    return [*(f"{key}={value}" for key, value in defaults.items() if key not in given), *words]


def in_hydras_grammar(override: str) -> str:
    """Hydra's grammar refuses a bare value with accents or brackets, as paths and formulas have."""
    key, _, value = override.partition("=")
    name = key.rpartition(".")[2].lstrip("+")
    if value in ("", "null"):
        return override
    if key.lstrip("+") in _HYDRA_LISTS and not value.startswith("["):
        return f"{key}=[{_quoted(value)}]"
    if not (is_path_key(name) or name in ("dir", "formula")) or "${" in value:
        return override
    if name == "dir" or os.path.lexists(value):
        return f"{key}={_quoted(value)}"
    return f"{key}={_quoted_alternatives(value)}"


def _quoted_alternatives(value: str) -> str:
    if call := _SWEEP_FUNCTION.fullmatch(value):
        return f"{call[1]}({_quoted_alternatives(re.sub(', +', ',', call[2]))})"
    if value.startswith(("'", '"')):
        return value
    return ",".join(text if text == "null" else _quoted(text) for text in value.split(","))


def _quoted(text: str) -> str:
    return text if text.startswith(("'", '"')) else "'" + text.replace("'", r"\'") + "'"


def is_path_key(name: str) -> bool:
    return name == "path" or name.endswith(("_path", "_dir", "_file"))


def absolute_paths(value: Any, key: str = "") -> Any:
    """Make every path in a config absolute. `notes` are the user's own text, and stay as typed."""
    if isinstance(value, dict) and key != "notes":
        return {name: absolute_paths(inner, str(name)) for name, inner in value.items()}
    if is_path_key(key) and type(value) in (str, int):
        return os.path.abspath(Path(str(value)).expanduser())  # noqa: PTH100 (keeps links)
    return value

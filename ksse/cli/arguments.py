"""The command line of the commands that take Hydra's overrides."""

import argparse
import os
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
    arguments.overrides = [_quoted_if_text(override) for override in arguments.overrides]
    if arguments.config_dir and not arguments.saved:
        # Hydra's own way to reuse a config: --config-path RUN --config-name config.
        named = Path(arguments.config_dir, arguments.config_name).with_suffix(".yaml")
        if named.name == "config.yaml" and named.with_name("run.json").exists():
            arguments.saved = named
    return arguments


def _quoted_if_text(override: str) -> str:
    """Hydra's grammar refuses a bare value with accents or brackets, as paths and formulas have."""
    key, _, value = override.partition("=")
    name = key.rpartition(".")[2].lstrip("+")
    if not (is_path_key(name) or name in ("dir", "formula")):
        return override
    if value in ("", "null") or value[0] in "'\"" or "${" in value:
        return override
    alternatives = [value] if name == "dir" or os.path.lexists(value) else value.split(",")
    return f"{key}=" + ",".join("'" + text.replace("'", r"\'") + "'" for text in alternatives)


def is_path_key(name: str) -> bool:
    return name == "path" or name.endswith(("_path", "_dir", "_file"))


def absolute_paths(value: Any, key: str = "") -> Any:
    """Make every path in a config absolute. `notes` are the user's own text, and stay as typed."""
    if isinstance(value, dict) and key != "notes":
        return {name: absolute_paths(inner, str(name)) for name, inner in value.items()}
    if is_path_key(key) and type(value) in (str, int):
        return os.path.abspath(Path(str(value)).expanduser())  # noqa: PTH100 (keeps links)
    return value

"""The `ksse` command. Subcommands are imported on use, so that help appears at once."""

import os
import signal
import sys
from importlib import import_module
from types import FrameType

from ksse import __version__
from ksse.cli.arguments import JOB_COMMANDS, SUBCOMMANDS
from ksse.runs.failures import describe, is_expected
from ksse.runs.progress import show_progress

_HELP = """\
usage: ksse [-m] [--from RUN] [key=value ...]
       ksse COMMAND [--help] ...

Kohn-Sham Spectral Embedding, scored beside its baselines.

  ksse                                   the embedded digits, start to finish
  ksse data=folder data.path=DIR         class folders of images
  ksse data=features data.path=FILE.npz  ready features
  ksse -m graph.column_weight=28,34,48 seed=0,1,2 hydra.sweep.dir=DIR

commands:
{commands}

options:
  -m, --multirun        sweep over comma-separated values
  --from RUN            start from a run's saved config
  --config-dir DIR      look for configs of your own there too
  --cfg job [-p KEY]    print the config, or one part of it, and run nothing
  --info                print Hydra's search path, defaults and plugins
  -sc install=bash      print the script for tab completion; also zsh and fish
  --version             print ksse's version

config groups (GROUP=OPTION):
{groups}
"""


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    show_progress()
    signal.signal(signal.SIGTERM, _terminate)
    try:
        return _dispatch(argv)
    except KeyboardInterrupt:
        print("ksse: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not is_expected(error):
            raise
        print(f"ksse: error: {describe(error)}", file=sys.stderr)
        return 1


def _dispatch(argv: list[str]) -> int:
    command, rest = (argv[0], argv[1:]) if argv and argv[0] in SUBCOMMANDS else ("run", argv)
    if command == "run" and {"-h", "--help"} & set(argv):
        print(_help(), end="")
        return 0
    if command == "run" and "--version" in argv:
        print(f"ksse {__version__}")
        return 0
    if command in JOB_COMMANDS:
        return import_module("ksse.cli.launch").launch(command, rest)
    return import_module(f"ksse.cli.commands.{command}").main(rest)


def _help() -> str:
    from ksse.resources import shipped_directory

    configs = shipped_directory("configs")
    groups = {
        group: ", ".join(sorted(option.stem for option in (configs / group).glob("*.yaml")))
        for group in (
            *("data", "backbone", "graph", "affinity", "solver"),
            *("protocol", "surgery", "logger", "experiment"),
        )
    }
    return _HELP.format(
        commands="\n".join(f"  {name:<12}{purpose}" for name, purpose in SUBCOMMANDS.items()),
        groups="\n".join(f"  {group:<12}{options}" for group, options in groups.items()),
    )


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind, so that the run records its state and its logger closes."""
    signal.signal(number, signal.SIG_DFL)
    raise SystemExit(128 + number)

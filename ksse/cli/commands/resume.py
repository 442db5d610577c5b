"""`ksse resume DIR`: continue a run or a sweep from its saved config."""

import argparse
import re
from pathlib import Path
from typing import Any

import yaml

from ksse.cli.arguments import SUBCOMMANDS, absolute_paths, in_hydras_grammar, is_path_key
from ksse.errors import InputError
from ksse.runs import ranks
from ksse.runs.directory import RunDirectory, exclusive
from ksse.runs.repair import mend
from ksse.runs.settings import MACHINE_KEY, flatten
from ksse.runs.sweep import open_runs


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ksse resume", description=SUBCOMMANDS["resume"])
    parser.add_argument("directory", type=Path, help="of a run, a sweep, or one job of a sweep")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="where data have moved to (data.path=, cache_dir=), how to compute (device=, "
        "extraction.batch_size=), or a sweep's launcher (hydra/launcher=, hydra.launcher.*=)",
    )
    arguments = parser.parse_args(argv)

    from ksse.cli.jobs import follow, run_alone
    from ksse.cli.launchers import run_sweep

    if ranks.is_follower():
        return follow()
    mend(arguments.directory.absolute())
    sweep = open_runs(arguments.directory.absolute())
    for_launcher = [
        override
        for override in arguments.overrides
        if sweep.launcher and override.lstrip("+").startswith(("hydra/launcher", "hydra.launcher"))
    ]
    if sweep.launcher:
        ranks.refuse_torchrun()
    if changes := [override for override in arguments.overrides if override not in for_launcher]:
        _change(sweep.jobs, changes)
    if sweep.launcher is None:
        return run_alone(sweep.jobs[0])
    return run_sweep(sweep, [in_hydras_grammar(override) for override in for_launcher])


def _change(jobs: list[RunDirectory], changes: list[str]) -> None:
    values = dict(_permitted(jobs, change) for change in changes)
    for job in jobs:
        with exclusive(job.path):
            job.check_config()
            record = job.record
            for key, value in values.items():
                *parents, name = key.split(".")
                node = record["config"]
                for parent in parents:
                    node = node[parent]
                node[name] = value
            job.reconfigure(record | {"overrides": [*record["overrides"], *changes]})


def _permitted(jobs: list[RunDirectory], change: str) -> tuple[str, Any]:
    """The data's fingerprint vouches for a new path. Another setting would make a new run."""
    key, _, text = change.partition("=")
    name, settings = key.rpartition(".")[2], [flatten(job.config, ".") for job in jobs]
    is_place = key.startswith(("data.", "backbone.")) and is_path_key(name)
    if not (text and key in settings[0] and (is_place or MACHINE_KEY.fullmatch(key))):
        raise InputError(
            f"resume cannot change {key}, only where the data are and how to compute; "
            f"for other settings, start a fresh run: {jobs[0].fresh_run} {change}"
        )
    if len({flat.get(key) for flat in settings}) > 1:
        raise InputError(f"the sweep's jobs differ in {key}: resume each job's directory")
    if is_path_key(name) and text != "null":
        return key, absolute_paths(text, name)
    value = yaml.safe_load(text) if re.fullmatch(r"-?\w+", text) else text
    if name == "devices" and value != 1 and jobs[0].record["sweep"]:
        ranks.refuse_several(key)
    return key, value

"""`ksse resume DIR`: continue a run or a sweep from its saved config."""

import argparse
import logging
from pathlib import Path

from ksse.cli import ranks
from ksse.cli.compose import absolute_paths
from ksse.cli.jobs import follow, run_alone
from ksse.cli.launchers import run_sweep
from ksse.cli.main import SUBCOMMANDS
from ksse.errors import InputError
from ksse.runs.directory import RunDirectory, exclusive
from ksse.runs.loggers import flatten
from ksse.runs.sweep import open_runs
from ksse.runs.tables import results_table

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ksse resume", description=SUBCOMMANDS["resume"])
    parser.add_argument("directory", type=Path, help="of a run, a sweep, or one job of a sweep")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="where data have moved to (data.path=, cache_dir=), or a sweep's launcher "
        "(hydra/launcher=, hydra.launcher.*=)",
    )
    arguments = parser.parse_args(argv)
    if ranks.is_follower():
        return follow()
    sweep = open_runs(arguments.directory.absolute())
    for_launcher = [
        override
        for override in arguments.overrides
        if sweep.launcher and override.lstrip("+").startswith(("hydra/launcher", "hydra.launcher"))
    ]
    moves = [override for override in arguments.overrides if override not in for_launcher]
    if moves:
        _relocate(sweep.jobs, moves)
    if sweep.launcher:
        ranks.refuse_in_sweep()
        return run_sweep(sweep, for_launcher)
    (job,) = sweep.jobs
    if job.state != "finished":
        return run_alone(job)
    ranks.lead(job.path)
    logger.info("%s has already finished", job.path)
    if job.command == "run" and (results := job.results):
        print(results_table(results))
    return 0


def _relocate(jobs: list[RunDirectory], moves: list[str]) -> None:
    """The data's fingerprint vouches for a new path. Any other change would be a new run."""
    settings = [flatten(job.config, ".") for job in jobs]
    places = {}
    for move in moves:
        key, _, value = move.partition("=")
        place = absolute_paths(value, key.rpartition(".")[2])
        holds_data = key == "cache_dir" or key.startswith(("data.", "backbone."))
        if not (holds_data and key in settings[0] and Path(place).is_absolute()):
            raise InputError(
                f"resume cannot change {key}, only where the data are; "
                f"for other settings, start a fresh run: ksse --from {jobs[0].path} {move}"
            )
        if len({flat.get(key) for flat in settings}) > 1:
            raise InputError(f"the sweep's jobs differ in {key}: resume each job's directory")
        places[key] = place
    for job in jobs:
        with exclusive(job.path):
            job.check_config()
            record = job.record
            for key, place in places.items():
                *parents, name = key.split(".")
                node = record["config"]
                for parent in parents:
                    node = node[parent]
                node[name] = place
            job.reconfigure(record)

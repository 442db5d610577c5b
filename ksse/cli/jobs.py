"""Execute one run directory, from wherever it has got to."""

import logging
import os
import shlex
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hydra.core.utils import env_override

from ksse.cli.arguments import JOB_COMMANDS
from ksse.cli.compose import build
from ksse.errors import InputError, KSSEError
from ksse.runs import ranks
from ksse.runs.attempts import attempt, logging_to
from ksse.runs.directory import RunDirectory, exclusive
from ksse.runs.failures import describe, is_expected
from ksse.runs.loggers import Logger
from ksse.runs.run import Run
from ksse.runs.tables import results_table

logger = logging.getLogger(__name__)
Execute = Callable[[dict[str, Any], Run], None]


def run_job(directory: RunDirectory, execute: Execute | None = None) -> None:
    """Execute the run's own command unless it has finished, or else `execute` on its config."""
    with exclusive(directory.path):
        if execute is None and directory.record["state"] == "finished":
            return
        with attempt(directory) as run:
            ranks.lead(directory.path)
            config = directory.config
            with logging_to(_logger_of(config), run):
                (execute or _command_of(directory))(config, run)


def record_death(directory: RunDirectory, cause: str) -> None:
    """A killed process could tell neither its directory nor its logger."""
    with exclusive(directory.path):
        directory.update(state="failed", error=cause)
        destination = _logger_of(directory.config)
        Run(directory).attach(destination)
        destination.finish(False)


def has_unsent(directory: RunDirectory) -> bool:
    record = directory.record
    with env_override(record["environment"]):
        return record["state"] == "finished" and _logger_of(record["config"]).has_unsent(directory)


def send_again(directory: RunDirectory) -> None:
    """Give a finished run's logger what it lacks, and compute nothing."""
    logger.info("Sending %s", directory.path)
    with exclusive(directory.path):
        run, variables = Run(directory), directory.record["environment"]
        with env_override(variables), logging_to(_logger_of(directory.config), run):
            run.publish({})


def run_alone(directory: RunDirectory) -> int:
    os.environ.update(directory.record["environment"])
    if directory.state == "finished":
        ranks.lead(directory.path)
        logger.info("%s has already finished", directory.path)
        if has_unsent(directory):
            send_again(directory)
    else:
        _run_in_this_process(directory)
        logger.info("Saved in %s", directory.path)
    if directory.command == "run" and (results := directory.results):
        print(results_table(results))
    return 0


def follow() -> int:
    """Do a rank's share of the run that rank 0 is executing."""
    logging.getLogger("ksse").setLevel(logging.WARNING)
    directory = RunDirectory(ranks.leaders_directory())
    os.environ.update(directory.record["environment"])
    if directory.record["state"] != "finished":
        _command_of(directory)(directory.config, Run(directory, is_writer=False))
    return 0


def _run_in_this_process(directory: RunDirectory) -> None:
    try:
        run_job(directory)
    except Exception as error:
        if is_expected(error) or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        trace = directory.path / "traceback.txt"
        raise KSSEError(f"{describe(error)} (traceback in {trace})") from error
    except BaseException:
        logger.info("Stopped. Continue with: ksse resume %s", shlex.quote(str(directory.path)))
        raise


def _logger_of(config: dict[str, Any]) -> Logger:
    return build(config["logger"]) if config.get("logger") else Logger()


def _command_of(directory: RunDirectory) -> Execute:
    command = directory.command
    if command not in JOB_COMMANDS:
        raise InputError(f"{directory.path} was made by `ksse {command}`; upgrade ksse")
    return import_module(f"ksse.cli.commands.{command}").execute

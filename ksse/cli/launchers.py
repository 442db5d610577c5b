"""Hand a sweep's unfinished jobs to a Hydra launcher, and sum up."""

import logging
import shlex
import time
from functools import partial
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from ksse.cli.compose import hydra_session
from ksse.cli.jobs import record_death, run_job
from ksse.errors import InputError, KSSEError
from ksse.runs.failures import describe
from ksse.runs.progress import show_progress
from ksse.runs.sweep import Sweep
from ksse.runs.tables import sweep_table
from ksse.runs.worker import run_in_worker

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.5


def run_sweep(sweep: Sweep, launcher_overrides: list[str]) -> int:
    place = shlex.quote(str(sweep.path))
    try:
        _launch(sweep, launcher_overrides)
        _wait_for_others(sweep)
    except (KeyboardInterrupt, SystemExit):
        logger.info("Stopped. Continue with: ksse resume %s", place)
        raise
    print(sweep_table(sweep))
    if unfinished := sum(job.state != "finished" for job in sweep.jobs):
        raise KSSEError(
            f"{unfinished} of {len(sweep.jobs)} jobs did not finish; a failed job keeps its "
            f"traceback.txt, and `ksse resume {place}` tries again"
        )
    if sweep.jobs[0].command == "run":
        logger.info("Next: ksse report %s", place)
    return 0


def _launch(sweep: Sweep, overrides: list[str]) -> None:
    """Each job has its config on disk, so the launcher only carries the job's number."""
    states = [job.state for job in sweep.jobs]
    due = [[f"job={n}"] for n, state in enumerate(states) if state not in ("finished", "running")]
    if not due:
        return
    logger.info("Launching %d of %d jobs in %s", len(due), len(states), sweep.path)
    labels = [" ".join(map("=".join, choices.items())) for choices in sweep.choices]
    task = partial(_task, [job.path.absolute() for job in sweep.jobs], labels)
    with hydra_session(sweep.jobs[0].command) as loader:
        config = loader.load_configuration(_register(sweep), overrides, RunMode.MULTIRUN)
        context = HydraContext(config_loader=loader, callbacks=Callbacks())
        try:
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
        except RuntimeError as error:
            raise InputError(f"{error}: install ksse[launchers]") from error
        try:
            for outcome in launcher.launch(due, initial_job_idx=0):
                outcome.return_value  # noqa: B018 (raises what the task raised)
        except Exception as error:
            logger.error("The launcher stopped: %s", describe(error))


def _task(paths: list[Path], labels: list[str], config: DictConfig) -> None:
    try:
        run_in_worker(paths[config.job], config.job, labels[config.job], run_job, record_death)
    finally:
        show_progress()


def _wait_for_others(sweep: Sweep) -> None:
    """Jobs outlive the launcher that started them, on a cluster or after a kill."""
    for number, job in enumerate(sweep.jobs):
        if job.state == "running":
            logger.info("Waiting for job %d, which another process is running", number)
        while job.state == "running":
            time.sleep(_POLL_SECONDS)


def _register(sweep: Sweep) -> str:
    store = ConfigStore.instance()
    store.store("saved", sweep.launcher, group="hydra/launcher")
    quiet = [{f"override hydra/{group}": "none"} for group in ("hydra_logging", "job_logging")]
    place = {"dir": str(sweep.path.absolute()), "subdir": "."}
    store.store(
        "ksse_jobs",
        {
            "defaults": ["_self_", {"override hydra/launcher": "saved"}, *quiet],
            "job": None,
            "hydra": {"sweep": place, "output_subdir": None},
        },
    )
    return "ksse_jobs"

"""Hand a sweep's unfinished jobs to its launcher, wait for them, and sum up."""

import logging
import math
import os
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from ksse.cli.compose import hydra_session
from ksse.cli.jobs import has_unsent, record_death, run_job, send_again
from ksse.errors import InputError, KSSEError
from ksse.runs import slurm
from ksse.runs.directory import RunDirectory
from ksse.runs.failures import describe
from ksse.runs.gpus import GpuPool, visible_gpus
from ksse.runs.progress import show_progress
from ksse.runs.sweep import Sweep
from ksse.runs.tables import sweep_table
from ksse.runs.worker import end_with, run_in_worker

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.5


def run_sweep(
    sweep: Sweep, launcher_overrides: Sequence[str] = (), numbers: list[int] | None = None
) -> int:
    """Bring the jobs with those `numbers`, or all of them, to their end."""
    place = shlex.quote(str(sweep.path))
    numbers = list(range(len(sweep.jobs))) if numbers is None else numbers
    try:
        _send_finished([sweep.jobs[number] for number in numbers])
        _launch(sweep, list(launcher_overrides), numbers)
        slurm.wait(sweep, numbers)
        _wait_for_others(sweep, numbers)
    except (KeyboardInterrupt, SystemExit):
        logger.info("Stopped. Continue with: ksse resume %s", place)
        raise
    print(sweep_table(sweep))
    if unsent := sum(has_unsent(sweep.jobs[number]) for number in numbers):
        logger.warning(
            "%d finished job(s) were not sent: `ksse resume %s` sends them", unsent, place
        )
    if unfinished := sum(sweep.jobs[number].state != "finished" for number in numbers):
        raise KSSEError(
            f"{unfinished} of {len(numbers)} jobs did not finish; a failed job keeps its "
            f"traceback.txt, and `ksse resume {place}` tries again"
        )
    if sweep.jobs[0].command == "run":
        logger.info("Next: ksse report %s", place)
    return 0


def launcher_settings(node: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    settings: Any = OmegaConf.to_container(node, resolve=True)
    if _kind(settings) != "SlurmLauncher":
        return settings
    keys = (line.partition("=")[0].lstrip("+") for line in overrides)
    typed = [key.rpartition(".")[2] for key in keys if key.startswith("hydra.launcher.")]
    return slurm.with_one_request_each(settings, typed)


def _kind(settings: Any) -> str:
    return settings["_target_"].rpartition(".")[2]


def _send_finished(jobs: list[RunDirectory]) -> None:
    for job in filter(has_unsent, jobs):
        send_again(job)
        if has_unsent(job):
            return  # each of the others would wait for the same fault


def _launch(sweep: Sweep, overrides: list[str], numbers: list[int]) -> None:
    with hydra_session(sweep.jobs[0].command, overrides=overrides) as loader:
        config = loader.load_configuration(_register(sweep), overrides, RunMode.MULTIRUN)
        settings = launcher_settings(config.hydra.launcher, overrides)
        # Two commands must not both find a job missing from the queue.
        with FileLock(sweep.path / ".submission.lock"):
            due = _due(sweep, numbers)
            if due and _kind(settings) == "SlurmLauncher":
                slurm.submit(sweep, {number: _task(sweep, number) for number in due}, settings)
                return
        if due:
            _launch_with_hydra(sweep, due, config, loader)


def _due(sweep: Sweep, numbers: list[int]) -> list[int]:
    queued = slurm.queued_jobs(sweep).keys() & numbers
    if queued:
        logger.info("%d of the jobs are already in Slurm's queue", len(queued))
    due = [
        number
        for number in numbers
        if number not in queued and sweep.jobs[number].state not in ("finished", "running")
    ]
    if due:
        logger.info("Launching %d of %d jobs in %s", len(due), len(sweep.jobs), sweep.path)
    return due


def _task(sweep: Sweep, number: int, gpus: GpuPool | None = None) -> Callable[[], None]:
    label = " ".join(map("=".join, sweep.choices[number].items()))
    path = sweep.jobs[number].path.absolute()
    return partial(run_in_worker, path, number, label, run_job, record_death, gpus)


def _launch_with_hydra(sweep: Sweep, due: list[int], config: DictConfig, loader: Any) -> None:
    """Each job has its config on disk, so the launcher only carries the job's number."""
    uses_gpu = any(sweep.jobs[number].config["device"] != "cpu" for number in due)
    gpus = _fit_to_machine(config.hydra.launcher, len(due), sweep.path, uses_gpu)
    call = partial(_call_task, {number: _task(sweep, number, gpus) for number in due})
    context = HydraContext(config_loader=loader, callbacks=Callbacks())
    try:
        launcher: Any = Plugins.instance().instantiate_launcher(context, call, config)
    except RuntimeError as error:
        raise InputError(f"{error}: install ksse[launchers]") from error
    if _kind(config.hydra.launcher) == "JoblibLauncher":
        launcher.joblib |= {"initializer": end_with, "initargs": (os.getpid(),), "batch_size": 1}
    try:
        for outcome in launcher.launch([[f"job={number}"] for number in due], initial_job_idx=0):
            outcome.return_value  # noqa: B018 (raises what the task raised)
    except Exception as error:
        logger.error("The launcher stopped: %s", describe(error))


def _fit_to_machine(launcher: DictConfig, jobs: int, path: Path, uses_gpu: bool) -> GpuPool | None:
    """Parallel jobs on this machine get a GPU each. They share one only if n_jobs asks for it."""
    kind = _kind(launcher)
    gpus = visible_gpus() if uses_gpu and kind in ("JoblibLauncher", "LocalLauncher") else []
    if not gpus:
        return None
    jobs_per_gpu = 1
    if kind == "JoblibLauncher":
        launcher.n_jobs = launcher.n_jobs if launcher.n_jobs > 0 else len(gpus)
        jobs_per_gpu = launcher.n_jobs  # places are taken GPU by GPU, so the load is even
    else:
        launcher.timeout_min *= math.ceil(jobs / len(gpus))  # its clock runs while a job waits
    return GpuPool(tuple(gpus), path.absolute() / ".gpus", jobs_per_gpu)


def _call_task(tasks: dict[int, Callable[[], None]], config: DictConfig) -> None:
    try:
        tasks[config.job]()
    finally:
        show_progress()


def _wait_for_others(sweep: Sweep, numbers: list[int]) -> None:
    """Another command may be running some of the jobs."""
    for number in numbers:
        if sweep.jobs[number].state == "running":
            logger.info("Waiting for job %d, which another process is running", number)
        while sweep.jobs[number].state == "running":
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

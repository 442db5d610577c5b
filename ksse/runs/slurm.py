"""Submit a sweep's jobs to Slurm with submitit, and follow them with squeue.

submitit's own waiting needs sacct, which a cluster without accounting lacks.
"""

import io
import logging
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ksse.errors import InputError, KSSEError
from ksse.runs.directory import exclusive
from ksse.runs.sweep import Sweep
from ksse.storage import Format

logger = logging.getLogger(__name__)
SUBMISSIONS = Format("ksse-slurm-jobs", 1)
_FILE = "slurm.json"
_FAILED = {"BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"}
_ENDED = {"CANCELLED", "COMPLETED", "PREEMPTED", *_FAILED}
# sbatch takes one request of each kind. The first of each has a default in ksse's launcher.
_REQUESTS = (
    ("mem_gb", "mem_per_cpu", "mem_per_gpu", "mem"),
    ("gpus_per_node", "gpus_per_task", "gpus", "gpus_per_socket", "gres"),
    ("cpus_per_task", "cpus_per_gpu"),
)
_EXTRA = "additional_parameters"
# submitit takes these under their own names, and the others with the prefix slurm_.
_GENERIC = (
    *("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task"),
    *("gpus_per_node", "tasks_per_node", "stderr_to_stdout"),
)
_LONGEST_POLL_SECONDS = 15


@dataclass(frozen=True)
class Queued:
    id: str
    state: str
    reason: str


def with_one_request_each(settings: dict[str, Any], typed: Iterable[str]) -> dict[str, Any]:
    """Of rival requests for memory, GPUs or CPUs, keep those just `typed`, or else drop ours."""
    extra = {key.replace("-", "_"): value for key, value in (settings.get(_EXTRA) or {}).items()}
    typed = {key.replace("-", "_") for key in typed}
    dropped = set()
    for kind in _REQUESTS:
        given = {key: extra.get(key, settings.get(key)) for key in kind}
        rivals = {key for key, value in given.items() if value is not None}
        if "gpu" not in str(given.get("gres")):
            rivals.discard("gres")
        if len(rivals) > 1:
            dropped |= rivals - typed if rivals & typed else {kind[0]}
    kept = {key: None if key in dropped else value for key, value in settings.items()}
    return kept | {_EXTRA: {key: value for key, value in extra.items() if key not in dropped}}


def submit(sweep: Sweep, tasks: Mapping[int, Callable[[], None]], settings: dict[str, Any]) -> None:
    """Submit one job array, and record each job's Slurm id."""
    import submitit

    if not shutil.which("sbatch"):
        raise InputError(
            "sbatch is not on PATH: start this on a Slurm cluster, or add hydra/launcher=basic"
        )
    parameters = {key: value for key, value in settings.items() if key != "_target_"}
    folder, requeues = parameters.pop("submitit_folder"), parameters.pop("max_num_timeout")
    if "no_requeue" not in parameters[_EXTRA]:
        parameters[_EXTRA] = {"requeue": True} | parameters[_EXTRA]
    parameters["gpus_per_node"] = parameters["gpus_per_node"] or None
    try:
        executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=requeues)
        with redirect_stderr(io.StringIO()):  # it prints what the error below says
            executor.update_parameters(
                **{key if key in _GENERIC else f"slurm_{key}": v for key, v in parameters.items()}
            )
            jobs = executor.submit_array([_Requeueable(task) for task in tasks.values()])
    except (RuntimeError, NameError) as error:
        raise InputError(f"Slurm refused the jobs: {error}") from error
    submitted = {
        sweep.job_name(sweep.jobs[number]): job.job_id
        for number, job in zip(tasks, jobs, strict=True)
    }
    SUBMISSIONS.save(sweep.path / _FILE, {"jobs": _submitted(sweep) | submitted})
    logger.info("Submitted as Slurm job %s", jobs[0].job_id.partition("_")[0])


def queued_jobs(sweep: Sweep) -> dict[int, Queued]:
    """By number, the sweep's unfinished jobs that Slurm still means to run."""
    return {n: job for n, job in _known_jobs(sweep).items() if job.state not in _ENDED}


def wait(sweep: Sweep, numbers: list[int]) -> None:
    """Until Slurm is done with those jobs, however they end."""
    started, shown, known = time.monotonic(), "", {}
    while True:
        try:
            known = {n: job for n, job in _known_jobs(sweep).items() if n in numbers}
            active = [job for job in known.values() if job.state not in _ENDED]
            if not active:
                break
            status = "Slurm: " + _summary(active)
        except KSSEError as error:  # a busy controller soon answers again
            status = f"Still waiting, though {error}"
        if status != shown:
            logger.info("%s", shown := status)
        time.sleep(min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - started) / 30))
    for number, ended in known.items():
        _record_ending(sweep, number, ended)


def _summary(jobs: list[Queued]) -> str:
    states = Counter(
        job.state.lower() + ("" if job.reason == "None" else f" ({job.reason})") for job in jobs
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))


def _record_ending(sweep: Sweep, number: int, ended: Queued) -> None:
    """A job that Slurm killed, or that never reached ksse, could not say so itself."""
    job = sweep.jobs[number]
    if job.state not in ("pending", "interrupted"):
        return
    cause = f"Slurm job {ended.id} ended as {ended.state}"
    if ended.state in _FAILED:
        with exclusive(job.path):
            job.update(state="failed", error=f"{cause}; see its output in the sweep's .submitit")
    else:
        logger.info("Job %d: %s", number, cause)


def _submitted(sweep: Sweep) -> dict[str, str]:
    path = sweep.path / _FILE
    return SUBMISSIONS.load(path)["jobs"] if path.exists() else {}


def _known_jobs(sweep: Sweep) -> dict[int, Queued]:
    submitted = _submitted(sweep)
    ids = {
        number: submitted[name]
        for number, job in enumerate(sweep.jobs)
        if (name := sweep.job_name(job)) in submitted and job.record["state"] != "finished"
    }
    listed = _squeue(ids.values()) if ids and shutil.which("squeue") else {}
    return {number: listed[slurm_id] for number, slurm_id in ids.items() if slurm_id in listed}


def _squeue(ids: Iterable[str]) -> dict[str, Queued]:
    arrays = ",".join(sorted({slurm_id.partition("_")[0] for slurm_id in ids}))
    command = ["squeue", "--noheader", "--array", "--all", "--states=all", f"--jobs={arrays}"]
    done = subprocess.run([*command, "--format=%i|%T|%r"], capture_output=True, text=True)
    # Slurm forgets a job some minutes after its end.
    if done.returncode and "Invalid job id" not in done.stderr:
        raise KSSEError(f"squeue cannot say which jobs are queued: {done.stderr.strip()}")
    rows = (line.strip().split("|", 2) for line in done.stdout.splitlines())
    return {row[0]: Queued(*row) for row in rows if len(row) == 3}


@dataclass(frozen=True)
class _Requeueable:
    """A task as submitit runs it. It resumes from its directory, so a requeue needs no state."""

    task: Callable[[], None]

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, _stop_if_ending)
        self.task()

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _stop_if_ending(number: int, frame: FrameType | None) -> None:
    """SIGTERM also warns of preemption. A job that left then would count as done, not requeued."""
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        task = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
        command[-1] = f"--jobs={task}"
    if subprocess.run(command, capture_output=True, text=True).stdout.strip() == "COMPLETING":
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

"""A sweep's jobs run in a child process, so that one that is killed takes no other with it.

The child serves job after job, which pays for imports and compiled code once.
"""

import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ksse.runs.directory import RunDirectory
from ksse.runs.failures import describe, is_expected
from ksse.runs.gpus import VISIBLE, GpuPool
from ksse.runs.progress import show_progress

logger = logging.getLogger(__name__)
Task = tuple[str, Callable[[], None]]  # the prefix of its messages, and the work
Environment = dict[str, str]
_POLL_SECONDS = 0.2
_child: tuple[int, Connection, Environment] | None = None


def run_in_worker(
    path: Path,
    number: int,
    label: str,
    run_job: Callable[[RunDirectory], None],
    record_death: Callable[[RunDirectory, str], None],
    gpus: GpuPool | None = None,
) -> None:
    """Execute a job. However it ends, its directory says so and nothing is raised."""
    directory, prefix = RunDirectory(path), f"[job {number}] "
    show_progress(prefix)
    environment = directory.record["environment"]
    if gpus and VISIBLE not in environment:
        environment |= gpus.environment(directory.config["device"])
    logger.info("Starting %s", label)
    code = _call((prefix, partial(run_job, directory)), environment)
    if code < 0 and directory.state in ("pending", "interrupted"):
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        cause = f"its process was killed by {signal.Signals(-code).name}{hint}"
        logger.error("Failed: %s", cause)
        _call((prefix, partial(record_death, directory, cause)), environment)


def end_with(parent: int) -> None:
    """End this process when its parent ends. joblib's workers would go on without it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _call(task: Task, environment: Environment) -> int:
    """Returns the child's exit code if it has ended, and otherwise 0."""
    global _child
    if _child and _child[2] != environment:  # libraries read their variables once, as they load
        _child[1].close()
        os.waitpid(_child[0], 0)
        _child = None
    pid, connection = _child[:2] if _child else _fork(environment)
    _child = None
    try:
        connection.send(task)
        if connection.recv():
            _child = pid, connection, environment
            return 0
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        os.kill(pid, signal.SIGINT)
        os.waitpid(pid, 0)
        raise
    with connection:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _fork(environment: Environment) -> tuple[int, Connection]:
    ours, theirs = Pipe()
    _flush()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    ours.close()
    os.environ.update(environment)
    _serve(theirs)


def _serve(parent: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, _interrupt_once)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's requeue is the parent's task
        tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        threading.Thread(target=_receive, args=(parent, tasks), daemon=True).start()
        reusable = True
        while reusable:
            reusable = _execute(*tasks.get())
            _flush()
            parent.send(reusable)
    finally:
        os._exit(0)


def _execute(prefix: str, work: Callable[[], None]) -> bool:
    """Returns whether this process is fit for another job."""
    show_progress(prefix)
    try:
        work()
    except Exception as error:
        logger.error("Failed: %s", describe(error))
        return is_expected(error)  # a CUDA error, for one, would poison every later job
    return True


def _receive(parent: Connection, tasks: "queue.SimpleQueue[Task]") -> None:
    try:
        while True:
            tasks.put(parent.recv())
    finally:
        os._exit(1)  # the parent is gone, and an orphan would keep its job locked


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    """Ctrl-C arrives twice: from the terminal, and passed on by the parent."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()

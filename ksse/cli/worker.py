"""A sweep's jobs run in a child process, so that one that is killed takes no other with it.

The child serves job after job, which pays for imports and compiled code once.
"""

import logging
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ksse.cli.jobs import run_job
from ksse.cli.main import show_progress
from ksse.runs.directory import RunDirectory
from ksse.runs.failures import describe, is_expected

logger = logging.getLogger(__name__)
_child: tuple[int, Connection] | None = None


def run_in_worker(path: Path, label: str) -> None:
    """Execute a job. However it ends, its directory says so and nothing is raised."""
    global _child
    show_progress()
    logger.info(label)
    pid, connection = _child or _fork()
    _child = None
    try:
        connection.send(path)
        if connection.recv():
            _child = pid, connection
            return
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        os.kill(pid, signal.SIGINT)
        os.waitpid(pid, 0)
        raise
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    connection.close()
    directory = RunDirectory(path)
    if code < 0 and directory.state in ("pending", "interrupted"):
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        error = f"its process was killed by {signal.Signals(-code).name}{hint}"
        logger.error("Failed: %s", error)
        with suppress(OSError):
            directory.update(state="failed", error=error)


def _fork() -> tuple[int, Connection]:
    ours, theirs = Pipe()
    _flush()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    ours.close()
    _serve(theirs)


def _serve(parent: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, _interrupt_once)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's requeue is the parent's task
        paths: queue.SimpleQueue[Path] = queue.SimpleQueue()
        threading.Thread(target=_receive, args=(parent, paths), daemon=True).start()
        reusable = True
        while reusable:
            reusable = _execute(paths.get())
            _flush()
            parent.send(reusable)
    finally:
        os._exit(0)


def _execute(path: Path) -> bool:
    """Returns whether this process is fit for another job."""
    rank = os.environ.get("LOCAL_RANK")
    try:
        run_job(RunDirectory(path))
    except Exception as error:
        logger.error("Failed: %s", describe(error))
        if not is_expected(error):  # a CUDA error, for one, would poison every later job
            return False
    return os.environ.get("LOCAL_RANK") == rank  # Lightning's DDP starts once in a process


def _receive(parent: Connection, paths: "queue.SimpleQueue[Path]") -> None:
    try:
        while True:
            paths.put(parent.recv())
    finally:
        os._exit(1)  # the parent is gone, and an orphan would keep its job locked


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    """Ctrl-C arrives twice: from the terminal, and passed on by the parent."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()

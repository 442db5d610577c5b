"""Run the real command in a process of its own, forked from one that has done the imports."""

import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 180
HEAD = "+methods.own._target_=tests.runs.outside.Head"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tests.runs.harness", "tests.runs.warm"])


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def succeeded(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.code == 1, self.err
        assert "Traceback" not in self.err
        last = self.err.splitlines()[-1]
        assert last.startswith("ksse: error: ")
        for phrase in phrases:
            assert phrase in last
        return self


class Command:
    def __init__(self, arguments, cwd, env=None, fault=None):
        """`fault` is (a write's number or a file's name, a signal or "full disk")."""
        self._output = Path(cwd) / f".output-{time.monotonic_ns()}"
        environment = _environment(env)
        self.process = _context.Process(
            target=_main, args=(list(map(str, arguments)), cwd, environment, self._output, fault)
        )
        self.process.start()

    def wait(self):
        self.process.join(PATIENCE)
        self.process.kill()
        return Outcome(self.process.exitcode, self.read(".out"), self.read(".err"))

    def read(self, suffix):
        path = self._output.with_suffix(suffix)
        return path.read_text() if path.exists() else ""


def run_fresh(arguments, cwd, env=None, runner=(), **options):
    """The command in a new interpreter, for what a fork cannot show: start-up, limits and exit."""
    done = subprocess.run(
        [sys.executable, *runner, "-m", "ksse", *map(str, arguments)],
        cwd=cwd,
        env=_environment({"OMP_NUM_THREADS": "1"} | (env or {})),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def _environment(extra):
    usual = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    return os.environ | usual | (extra or {})


def _main(arguments, cwd, environment, output, fault):
    from ksse.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if fault:
        _arrange(*fault)
    sys.exit(main(arguments))


def _arrange(point, kind):
    """Every stored file is renamed into place, so that is where to count and to strike."""
    real, command = Path.replace, os.getpid()
    # Shared, because a sweep's jobs run in a child process.
    writes, struck = (multiprocessing.Value("i", 0, lock=False) for _ in range(2))

    def replace(scratch, target):
        writes.value += 1
        if kind == "count":
            Path("writes").write_text(str(writes.value))
        due = not struck.value and (writes.value == point or Path(target).match(str(point)))
        struck.value |= due
        if kind == "full disk" and struck.value:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if due:
            os.kill(command, kind)
            # A command that is stopping waits for its writer thread, so that one must go on.
            time.sleep(PATIENCE if threading.current_thread() is threading.main_thread() else 0.5)
        return real(scratch, target)

    Path.replace = replace


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_same_predictions(one, other):
    first, second = (torch.load(run / "predictions.pt", weights_only=True) for run in (one, other))
    assert first.keys() == second.keys() >= {"val"}
    for split in first.keys() & {"val", "test"}:
        torch.testing.assert_close(first[split], second[split], rtol=0, atol=0)

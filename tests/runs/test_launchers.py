"""Parallel jobs on one machine: their GPUs, and their end."""

import os
from pathlib import Path

import pytest

from ksse.runs.gpus import GpuPool, visible_gpus
from tests.runs.harness import wait_until

WATCHER = [
    "+methods.own._target_=tests.runs.outside.watcher",
    "+methods.own.ledger_path=ledger",
    "+methods.own.variable=CUDA_VISIBLE_DEVICES",
    "hydra.sweep.dir=sweep",
]


def ledger(folder):
    path = folder / "ledger"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


def test_gpus_are_listed_without_cuda(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A\nGPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]
    for text, names in (("", []), ("-1", []), ("3, 5", ["3", "5"])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", text)
        assert visible_gpus() == names


def test_a_job_that_names_its_gpu_sees_them_all(tmp_path):
    pool = GpuPool(("3", "5"), tmp_path, jobs_per_gpu=1)
    assert pool.environment("cuda:1") == {"CUDA_VISIBLE_DEVICES": "3,5"}
    assert pool.environment("auto") == pool.environment("cuda") == {"CUDA_VISIBLE_DEVICES": "3"}


def test_submitit_local_gives_each_job_a_gpu(ksse, quick, tmp_path):
    grid = ["seed=0,1", "+methods.own.company=2", "hydra/launcher=submitit_local"]
    # No machine has these GPUs, so the jobs run on the CPU.
    ksse("-m", *quick, *WATCHER, *grid, env={"CUDA_VISIBLE_DEVICES": "93,95"}).succeeded()
    assert sorted(gpu for gpu, *_ in ledger(tmp_path)) == ["93", "95"]


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
def test_joblibs_workers_have_a_gpu_each_and_end_with_a_killed_sweep(start, quick, tmp_path):
    grid = ["seed=0,1,2", "+methods.own.company=3", "hydra/launcher=joblib"]
    sweep = start("-m", *quick, *WATCHER, *grid, env={"CUDA_VISIBLE_DEVICES": "93,95"})
    wait_until(lambda: len(ledger(tmp_path)) == 2 or not sweep.process.is_alive())
    assert sorted(gpu for gpu, *_ in ledger(tmp_path)) == ["93", "95"], sweep.read(".err")
    processes = [pid for _, *pids in ledger(tmp_path) for pid in pids]
    assert all(map(is_alive, processes))
    sweep.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert len(ledger(tmp_path)) == 2

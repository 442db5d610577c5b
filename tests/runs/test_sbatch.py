"""What ksse asks of sbatch, seen by a script in its place. test_slurm.py has the real one."""

import os
import shutil

import pytest

from ksse.runs.sweep import open_runs


@pytest.fixture
def submit(ksse, tmp_path):
    refusal = f'cp "$1" {tmp_path}/script; echo "sbatch: error: no such queue" >&2; exit 1'
    for name, text in (("sbatch", refusal), ("srun", "exit 1")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def options(*arguments):
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        outcome = ksse(*arguments, env=env).refused("sbatch: error: no such queue")
        assert outcome.err.count("no such queue") == 1
        lines = (tmp_path / "script").read_text().splitlines()
        flags = (line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH"))
        return dict(flag.partition("=")[::2] for flag in flags)

    return options


def test_a_sweep_asks_for_one_gpu_a_job_and_can_be_resumed_here(ksse, submit, quick, tmp_path):
    grid = ["seed=0,1", "hydra/launcher=slurm", "hydra.launcher.partition=gpu"]
    asked = submit("-m", *quick, *grid, "hydra.sweep.dir=sweep")
    expected = {"gpus-per-node": "1", "ntasks-per-node": "1", "array": "0-1%2", "mem": "64GB"}
    assert asked.items() >= (expected | {"partition": "gpu", "requeue": ""}).items()

    shutil.move(tmp_path / "sweep", tmp_path / "moved")
    asked = submit(
        "resume", "moved", "hydra.launcher.timeout_min=7", "hydra.launcher.mem_per_cpu=2G"
    )
    assert (asked["time"], asked["mem-per-cpu"]) == ("7", "2G") and "mem" not in asked
    assert asked["output"].startswith(f"{tmp_path}/moved/")
    ksse("resume", "moved", "hydra/launcher=basic").succeeded()
    assert [job.state for job in open_runs(tmp_path / "moved").jobs] == ["finished"] * 2


@pytest.mark.parametrize(
    ("typed", "kept", "dropped"),
    [
        ("hydra.launcher.mem_per_gpu=9G", "mem-per-gpu", "mem"),
        ("hydra.launcher.gres=gpu:a100:1", "gres", "gpus-per-node"),
        ("hydra.launcher.gres=scratch:1", "gpus-per-node", None),
        ("+hydra.launcher.additional_parameters.gpus=1", "gpus", "gpus-per-node"),
        ("+hydra.launcher.additional_parameters={mem-per-cpu:1G}", "mem-per-cpu", "mem"),
        ("hydra.launcher.cpus_per_gpu=4", "cpus-per-gpu", "cpus-per-task"),
        ("hydra.launcher.gpus_per_node=0", "mem", "gpus-per-node"),
    ],
)
def test_a_users_request_replaces_the_default(submit, quick, typed, kept, dropped):
    asked = submit("-m", *quick, "hydra/launcher=slurm", typed)
    assert kept in asked and dropped not in asked

"""Sweeps on a real Slurm. `make test-slurm` runs these."""

import pytest

from ksse.runs.sweep import open_runs
from tests.runs import cluster
from tests.runs.cluster import slurm
from tests.runs.harness import HEAD, assert_same_predictions, wait_until

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not cluster.can_start(), reason="needs root, and Slurm's daemons"),
]
ON_SLURM = ["hydra/launcher=slurm", "hydra.sweep.dir=sweep"]
HELD = [HEAD, "+methods.own.ledger_path=ledger", "+methods.own.wait_path=go"]


@pytest.fixture(scope="module")
def daemons():
    with pytest.MonkeyPatch.context() as patch, cluster.one_node(patch):
        yield


@pytest.fixture(autouse=True)
def empty_queue(daemons):
    yield
    cluster.cancel_all()


def queue(columns):
    return sorted(slurm("squeue", "--noheader", "--array", f"--format={columns}").split())


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def attempts(sweep):
    return [len(job.record["attempts"]) for job in open_runs(sweep).jobs]


def test_each_job_gets_a_gpu_and_a_resume_submits_none_again(start, quick, tmp_path):
    own = [
        "+methods.own._target_=tests.runs.outside.watcher",
        "+methods.own.variable=CUDA_VISIBLE_DEVICES",
        "+methods.own.ledger_path=ledger",
        "+methods.own.company=3",
    ]
    first = start("-m", *quick, *own, "seed=0,1,2", "hydra.launcher.mem_per_cpu=1G", *ON_SLURM)
    wait_until(lambda: len(lines(tmp_path / "ledger")) == 2)
    assert sorted(line.split()[0] for line in lines(tmp_path / "ledger")) == ["0", "1"]
    assert queue("%T,%m") == ["PENDING,1G", "RUNNING,1G", "RUNNING,1G"]
    ids = queue("%i")
    first.process.kill()

    second = start("resume", "sweep")
    wait_until(lambda: "Slurm: 1 pending" in second.read(".err"))
    assert queue("%i") == ids
    with (tmp_path / "ledger").open("a") as ledger:
        ledger.write("the third job cannot start until these two end\n")
    outcome = second.wait().succeeded()
    assert "Jobs: 3 finished" in outcome.out and attempts(tmp_path / "sweep") == [1, 1, 1]
    assert "sacct" not in first.read(".err") + outcome.err
    assert len(outcome.err.splitlines()) < 12


def test_scancel_ends_the_wait_and_a_resume_finishes(ksse, start, quick, tmp_path):
    one_at_a_time = "hydra.launcher.array_parallelism=1"
    sweep = start("-m", *quick, *HELD, "seed=0,1", one_at_a_time, *ON_SLURM)
    wait_until((tmp_path / "ledger").exists)
    slurm("scancel", "--me")
    assert "CANCELLED" in sweep.wait().refused("2 of 2 jobs did not finish").err
    assert [job.state for job in open_runs(tmp_path / "sweep").jobs] == ["interrupted", "pending"]
    (tmp_path / "go").touch()
    ksse("resume", "sweep", "hydra.launcher.array_parallelism=2").succeeded()
    assert attempts(tmp_path / "sweep") == [2, 1]


def test_a_requeued_job_continues_where_requeues_are_off_by_default(ksse, start, quick, tmp_path):
    sweep, ledger = start("-m", *quick, *HELD, *ON_SLURM), tmp_path / "ledger"
    wait_until(ledger.exists)
    [checkpoint] = tmp_path.glob("sweep/shared/knn.val-*")
    written, [job] = checkpoint.stat().st_mtime_ns, queue("%i")
    warning_of_time_limit, preemption = ["scancel", "--signal=USR2"], ["scontrol", "requeue"]
    for count, command in enumerate([warning_of_time_limit, preemption], 2):
        slurm(*command, job)
        wait_until(lambda count=count: len(lines(ledger)) == count)
    (tmp_path / "go").touch()
    sweep.wait().succeeded()
    assert attempts(tmp_path / "sweep") == [3] and checkpoint.stat().st_mtime_ns == written
    ksse("-m", *quick, *HELD, "hydra.sweep.dir=here").succeeded()
    assert_same_predictions(tmp_path / "sweep/0", tmp_path / "here/0")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("partition=absent", "invalid partition"), ("mem_gb=9000", "Memory specification")],
)
def test_a_refusal_ends_with_sbatchs_reason(ksse, quick, setting, reason):
    ksse("-m", *quick, f"hydra.launcher.{setting}", *ON_SLURM).refused("Slurm refused", reason)


def test_a_job_that_never_reaches_ksse_is_failed(ksse, quick, tmp_path):
    ksse("-m", *quick, "hydra.launcher.setup=exit 3", *ON_SLURM).refused("1 of 1")
    assert "ended as FAILED" in open_runs(tmp_path / "sweep").jobs[0].error

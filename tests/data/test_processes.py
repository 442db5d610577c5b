"""Extraction that is shared between processes, killed, or started twice."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ksse.data import Compute
from ksse.modules import extraction
from tests.data.pictures import TINY_OVERRIDES, assert_same_sets, stored_keys
from tests.runs.harness import ROOT

FIVES = Compute("cpu", batch_size=5)  # 24 images: an odd number of batches, the last one short

# `ksse extract`, which hangs while it writes its third shard.
STALLING = """
import sys
from ksse.cli.main import main
from ksse.features import store
from ksse.modules import extraction

def stall(self, path, content, save=store.Format.save):
    if len(list(path.parent.glob("[0-9]*.npy"))) == 3:
        print("stalled", flush=True)
        sys.stdin.read()
    save(self, path, content)

extraction.SHARD_ROWS, store.Format.save = 5, stall
main(sys.argv[1:])
"""


@pytest.fixture
def alone(root, tmp_path, load):
    return load(root, cache_dir=tmp_path / "alone", compute=FIVES)


def assert_each_image_once(cache):
    assert len(stored_keys(cache)) == len(set(stored_keys(cache))) == 24


def test_two_gloo_processes_match_one_with_every_image_once(ksse, root, load, cache, alone):
    settings = ["extraction.accelerator=cpu", "extraction.devices=2", "extraction.batch_size=5"]
    ksse("extract", "data=folder", f"data.path={root}", *TINY_OVERRIDES, *settings).succeeded()
    shards = [len(torch.load(path)["keys"]) for path in cache.glob("features/*/*.pt")]
    assert sorted(shards) == [10, 14]
    assert_each_image_once(cache)
    assert_same_sets(load(root), alone)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_decoding_workers_change_nothing(root, load, alone):
    assert_same_sets(load(root, compute=Compute("cpu", batch_size=5, workers=2)), alone)


def test_a_killed_job_frees_its_lock_and_keeps_its_whole_shards(
    root, load, cache, alone, monkeypatch
):
    settings = ["extraction.accelerator=cpu", "extraction.batch_size=5", f"cache_dir={cache}"]
    command = ["extract", "data=folder", f"data.path={root}", *TINY_OVERRIDES, *settings]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLING, *command], cwd=ROOT, **pipes) as job:
        assert job.stdout.readline() == b"stalled\n"
        assert len(stored_keys(cache)) == 10
        # The job dies only once this process says that it is waiting for it.
        monkeypatch.setattr("ksse.data.cache.logger.info", lambda *_: job.kill())
        sets = load(root, compute=FIVES)
        assert job.wait(10) == -signal.SIGKILL
    assert_each_image_once(cache)
    assert_same_sets(sets, alone)


def test_concurrent_jobs_extract_once_between_them(root, load, cache, alone, monkeypatch):
    fill, other_waits = extraction.fill_store, threading.Event()

    def fill_once_the_other_waits(*arguments):
        assert other_waits.wait(60)
        fill(*arguments)

    monkeypatch.setattr(extraction, "fill_store", fill_once_the_other_waits)
    monkeypatch.setattr("ksse.data.cache.logger.info", lambda *_: other_waits.set())
    with ThreadPoolExecutor(2) as pool:
        for sets in pool.map(lambda _: load(root, compute=FIVES), range(2)):
            assert_same_sets(sets, alone)
    assert_each_image_once(cache)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_stops_extraction_at_once_and_loses_no_batch(
    ksse, root, load, cache, alone, monkeypatch, number, ending
):
    step = extraction.FeatureExtractor.predict_step

    def interrupted(self, batch, batch_idx):
        if batch_idx == 3:
            signal.raise_signal(number)
        return step(self, batch, batch_idx)

    ksse("--version")  # installs the command's own handler
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(extraction.FeatureExtractor, "predict_step", interrupted)
        load(root, compute=FIVES)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(stored_keys(cache)) == 15
    assert_same_sets(load(root, compute=FIVES), alone)
    assert_each_image_once(cache)


def test_a_full_disk_leaves_no_shard_that_counts(root, load, cache, alone, monkeypatch):
    def half_written(path, _):
        path.write_bytes(b"\x93NUMPY")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("numpy.save", half_written)
        load(root, compute=FIVES)
    assert not list(cache.glob("features/*/*"))
    assert_same_sets(load(root, compute=FIVES), alone)

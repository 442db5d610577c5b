"""Extraction that is shared between processes, killed, or started twice."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ksse.data import Compute
from ksse.data.batches import Batch
from ksse.features import writing
from ksse.modules import extraction
from tests.data.pictures import TINY_OVERRIDES, assert_same_sets, stored_keys
from tests.runs.harness import ROOT

FIVES = Compute("cpu", batch_size=5)  # 24 images: an odd number of batches, the last one short

# `ksse extract`, which hangs while it writes its third shard.
STALLING = """
import sys
from ksse.cli.main import main
from ksse.features import store
from ksse.features import writing

def stall(self, path, content, save=store.Format.save):
    if len(list(path.parent.glob("[0-9]*.npy"))) == 3:
        print("stalled", flush=True)
        sys.stdin.read()
    save(self, path, content)

writing.SHARD_ROWS, store.Format.save = 5, stall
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
@pytest.mark.parametrize("room", [0, 10**12])
def test_decoding_workers_change_nothing_whatever_shared_memory_there_is(
    root, load, alone, monkeypatch, room
):
    shared, to = set(), Batch.to

    def arrive(batch, device):
        shared.update(torch.as_tensor(stack).is_shared() for stack in batch.stacks)
        return to(batch, device)

    monkeypatch.setattr(writing, "shared_memory_room", lambda: room)
    monkeypatch.setattr(Batch, "to", arrive)
    monkeypatch.setattr("ksse.data.survey.READ_AHEAD_BYTES", 1)
    assert_same_sets(load(root, compute=Compute("cpu", batch_size=5, workers=2)), alone)
    assert shared == {room > 0}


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
    fill, other_waits = writing.fill_store, threading.Event()

    def fill_once_the_other_waits(*arguments):
        assert other_waits.wait(60)
        fill(*arguments)

    monkeypatch.setattr(writing, "fill_store", fill_once_the_other_waits)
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
    def half_written(file, _):
        file.write(b"\x93NUMPY")
        raise OSError(28, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=f"No space.*{cache}.*KSSE_CACHE_DIR"),
    ):
        patch.setattr("numpy.lib.format.write_array_header_1_0", half_written)
        load(root, compute=FIVES)
    assert not list(cache.glob("features/*/*"))
    assert_same_sets(load(root, compute=FIVES), alone)

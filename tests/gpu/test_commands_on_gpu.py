"""Every command on the second stand-in GPU, in this process. None may touch the first."""

import csv
from pathlib import Path

import numpy as np
import pytest

from ksse import LinearProbe
from ksse.cli.arguments import SUBCOMMANDS
from tests.audit.audits import SMALL_AUDIT, main, read_audit, save_features
from tests.data.pictures import TINY_OVERRIDES, split_folders
from tests.runs.harness import assert_same_predictions, read_json

ON_GPU = "device=cuda:1"
IMAGES = "data=folder", "data.path=images", "cache_dir=cache"


@pytest.fixture
def ksse(gpu, tmp_path, monkeypatch):
    """Runs a command, which must end with `code` and use exactly the GPUs `on`."""
    monkeypatch.chdir(tmp_path)
    split_folders(tmp_path / "images", train=10, test=3)

    def run(*arguments, on=(1,), code=0):
        gpu.reset()
        assert main(list(map(str, arguments))) == code
        assert gpu.touched == set(on) and gpu.current == 0

    return run


@pytest.fixture
def features(tmp_path):
    """Few channels and a given validation split, because the kernel's shim is slow."""
    path = tmp_path / "features.npz"
    overrides = save_features(path, separation=2, channels=3)
    arrays = dict(np.load(path))
    for name in "features", "labels":
        arrays[f"val_{name}"], arrays[f"test_{name}"] = (
            arrays[f"test_{name}"][i::2] for i in (0, 1)
        )
    np.savez(path, **arrays)
    return overrides


def test_every_command_has_a_test():
    tested = {word for name in globals() if name.startswith("test_") for word in name.split("_")}
    assert tested >= SUBCOMMANDS.keys()


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_run_scores_as_on_the_cpu(ksse, gpu, features, protocol):
    common = *features, f"protocol={protocol}", "graph.thawed_per_class=25"
    ksse(*common, "device=cpu", "hydra.run.dir=host", on=())
    ksse(*common, ON_GPU, "hydra.run.dir=run")
    assert gpu.launches > 0
    host, run = (read_json(f"{name}/results.json")["methods"] for name in ("host", "run"))
    for method, scores in host.items():
        assert run[method]["test"]["top1"] == pytest.approx(scores["test"]["top1"], abs=1), method


def test_resume_repeats_a_run_bit_for_bit(ksse, features, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    common = *features, ON_GPU, "graph.thawed_per_class=25"
    ksse(*common, "hydra.run.dir=whole")
    with monkeypatch.context() as patch:
        patch.setattr(LinearProbe, "predict_proba", interrupt)
        ksse(*common, "hydra.run.dir=run", code=130)
    ksse("resume", "run")
    assert_same_predictions(Path("whole"), Path("run"))


def test_predict_embed_report_cache_and_diagnose_after_a_run_on_images(ksse):
    """With the solver on the CPU, as on a machine that has a GPU but no CuPy."""
    ksse(*IMAGES, *TINY_OVERRIDES, "solver.backend=numba", ON_GPU, "hydra.run.dir=run")
    for name, device, on in (("gpu", "cuda:1", [1]), ("host", "cpu", [])):
        options = "run", "images/test", "--device", device, "--cache-dir", name
        ksse("predict", *options, "-o", f"{name}.csv", on=on)
        # Inductive, because the features' last bits decide where a transductive query is placed.
        ksse("embed", *options, "--method", "ksse_inductive", "-o", f"{name}.npz", on=on)
        with Path(f"{name}.csv").open() as file:
            rows = list(csv.reader(file))[1:]
        assert len(rows) == 9 and all(Path(row[0]).parent.name == row[1] for row in rows)
    found, expected = (np.load(f"{name}.npz")["embedding"] for name in ("gpu", "host"))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    ksse("report", "run", on=())
    ksse("cache", on=())
    ksse("diagnose", "run", "--channels", 1, "--longest-cycle", 3, "--starts", 12, on=())


def test_extract_gives_the_cpus_features(ksse):
    common = "extract", *IMAGES[:2], *TINY_OVERRIDES
    ksse(*common, "device=cpu", "cache_dir=host", "output_path=host.npz", on=())
    ksse(*common, ON_GPU, "cache_dir=gpu", "output_path=gpu.npz")
    found, expected = (np.load(f"{name}.npz")["test_features"] for name in ("gpu", "host"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_audit(ksse, features):
    ksse("audit", *features, *SMALL_AUDIT, "backend=torch", ON_GPU, "hydra.run.dir=run")
    assert read_audit(Path("run"))["findings"]


def test_pretrain_leaves_weights_that_open_on_the_cpu(ksse):
    training = "training.epochs=2", "training.warmup_epochs=1", "training.batch_size=8"
    small = "backbone.name=test_resnet", "projector.widths=[16,8]", "probe.views=2"
    ksse("pretrain", *IMAGES, *training, *small, "monitor.knn_every=1", ON_GPU, "hydra.run.dir=run")
    backbone = "backbone=pretrained", "backbone.weights_path=run/backbone.pt"
    ksse("extract", *IMAGES, *backbone, "device=cpu", on=())


def test_doctor_checks_the_current_gpu(ksse, capsys):
    ksse("doctor", on=[0])
    assert "cuda back end   ok" in capsys.readouterr().out

import numpy as np
import pytest

from ksse.cli.compose import compose
from tests.runs.harness import Command


def save_features(path, seed=0, **sizes):
    """Four overlapping classes: hard enough that the methods disagree.

    `sizes` are per class, by split. By default all three are given, so each method is fitted once.
    """
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(4, 12)) * 0.7
    arrays = {}
    for split, per_class in (sizes or {"train": 24, "val": 6, "test": 15}).items():
        labels = np.repeat(np.arange(4), per_class)
        noise = generator.normal(size=(len(labels), 12))
        arrays[f"{split}_features"] = (centres[labels] + noise).astype(np.float32)
        arrays[f"{split}_labels"] = labels
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def make_features():
    return save_features


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides for a run of about a second, whose queries fill several blocks."""
    folder = tmp_path_factory.mktemp("data")
    path = save_features(folder / "features.npz")
    return ["data=features", f"data.path={path}", f"cache_dir={folder}", "graph.thawed_per_class=5"]


@pytest.fixture(scope="session")
def quick(tiny):
    """Overrides for a run of k-NN alone, where the methods do not matter."""
    others = compose("run", [])["methods"].keys() - {"knn"}
    return [*tiny, *(f"methods.{name}=null" for name in sorted(others))]


@pytest.fixture
def pictures():
    """Overrides for a run on real images, through a small backbone with seeded weights."""
    data = ["data.train_per_class=6", "data.test_per_class=2", "cache_dir=cache"]
    backbone = ["backbone.name=test_resnet", "backbone.pretrained=false", "backbone.size=32"]
    return [*data, *backbone, "graph.size=100", "graph.column_weight=12"]


@pytest.fixture
def start(tmp_path):
    started = []

    def begin(*arguments, cwd=tmp_path, **options):
        started.append(Command(arguments, cwd, **options))
        return started[-1]

    yield begin
    for command in started:
        command.process.kill()


@pytest.fixture
def ksse(start):
    return lambda *arguments, **options: start(*arguments, **options).wait()


@pytest.fixture(scope="session")
def reference(tiny, tmp_path_factory):
    """An uninterrupted run: its directory, its output, and how many files it wrote."""
    cwd = tmp_path_factory.mktemp("reference")
    outcome = Command([*tiny, "hydra.run.dir=run"], cwd, fault=(0, "count")).wait().succeeded()
    return cwd / "run", outcome, int((cwd / "writes").read_text())

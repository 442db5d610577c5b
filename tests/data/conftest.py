import logging
import signal

import pytest

from ksse.cli.main import main
from ksse.data import Folder
from ksse.features.load import load_features
from tests.data.pictures import TINY, split_folders
from tests.runs.harness import Outcome


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return split_folders(tmp_path / "images")


@pytest.fixture
def load(cache):
    def features(source, backbone=TINY, cache_dir=cache, **settings):
        source = source if hasattr(source, "read") else Folder(source)
        return load_features(source, backbone, cache_dir=cache_dir, **settings)

    return features


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """What the untouched `root` gives."""
    folder = tmp_path_factory.mktemp("clean")
    return load_features(Folder(split_folders(folder / "images")), TINY, cache_dir=folder / "cache")


@pytest.fixture
def ksse(tmp_path, cache, capfd, monkeypatch):
    """The command, in this process, which has timm and Lightning imported already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KSSE_CACHE_DIR", str(cache))
    logger, on_sigterm = logging.getLogger("ksse"), signal.getsignal(signal.SIGTERM)
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def command(*arguments):
        capfd.readouterr()
        return Outcome(main(list(map(str, arguments))), *capfd.readouterr())

    yield command
    signal.signal(signal.SIGTERM, on_sigterm)

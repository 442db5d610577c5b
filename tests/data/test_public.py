import gzip
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision import datasets

from ksse.data import CIFAR10, CIFAR100, Digits, FashionMNIST
from ksse.errors import InputError


def test_digits_are_real_images_with_distinct_splits(cache):
    data = Digits().read(cache)
    for samples, count in ((data.train, 40), (data.test, 20)):
        assert np.unique(samples.labels, return_counts=True)[1].tolist() == [count] * 10
    assert data.train.items.pixels.max() == 255
    train, test = (
        {s.items.read(row).key for row in range(len(s.items))} for s in (data.train, data.test)
    )
    assert not train & test


@pytest.mark.parametrize("source", [CIFAR10, CIFAR100])
def test_cifar_comes_from_torchvision_once(source, cache, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)

    def download(root, train, download):
        return SimpleNamespace(data=pixels + train, targets=[1, 0, 1, 0], classes=["ship", "cat"])

    monkeypatch.setattr(datasets, source.__name__, download)
    source().read(cache)
    monkeypatch.delattr(datasets, source.__name__)
    data = source(train_per_class=1).read(cache)
    assert data.train.labels.tolist() == ["cat", "ship"]
    assert np.array_equal(data.train.items.pixels, pixels[:2] + 1)
    assert np.array_equal(data.test.items.pixels, pixels)


def test_a_failed_download_says_how_to_supply_the_data(cache, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(datasets, "CIFAR10", offline)
    with pytest.raises(InputError, match=r"another machine, and set data\.path"):
        CIFAR10().read(cache)


def test_fashion_mnist_is_read_from_its_idx_files(tmp_path, cache):
    pixels = np.random.default_rng(0).integers(256, size=(2, 28, 28), dtype=np.uint8)
    for prefix in ("train", "t10k"):
        for name, values in {"images-idx3": pixels, "labels-idx1": np.uint8([9, 1])}.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            path = tmp_path / f"{prefix}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(header + values.tobytes()))
    data = FashionMNIST(path=tmp_path).read(cache)
    assert data.test.labels.tolist() == ["Ankle boot", "Trouser"]
    assert np.array_equal(np.asarray(data.train.items.load(1)), np.dstack([pixels[1]] * 3))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole idx file"):
        FashionMNIST(path=tmp_path).read(cache)

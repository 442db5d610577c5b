"""Small folders of images, and a backbone that takes milliseconds."""

import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ksse.data import Backbone

TINY = Backbone("test_efficientnet", pretrained=False, size=32, precision="float32")
TINY_OVERRIDES = [
    *("backbone.name=test_efficientnet", "backbone.pretrained=false"),
    *("backbone.size=32", "backbone.precision=float32"),
]
CLASSES = ("cat", "dog", "owl")


def picture(name, tint=(0, 0, 0), shape=(20, 24)):
    """Noise that `name` seeds, over a tint."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(96, size=(*shape, 3))
    return Image.fromarray((noise + tint).astype(np.uint8))


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return Path(path)


def class_folders(root, count=6, classes=CLASSES):
    """The images depend on the root's name, so train and test differ."""
    for number, name in enumerate(classes):
        for i in range(count):
            image = picture(f"{root.name} {number} {i}", 150 * np.eye(3, dtype=int)[number % 3])
            save(image, root / name / f"{i:02}.png")
    return root


def split_folders(root, classes=CLASSES, **counts):
    for split, count in (counts or {"train": 6, "test": 2}).items():
        class_folders(root / split, count, classes)
    return root


def stored_keys(cache):
    """The image of every row that was ever extracted into `cache`."""
    manifests = Path(cache).glob("features/*/[0-9]*.pt")
    return [
        bytes(key) for m in manifests for key in torch.load(m, weights_only=True)["keys"].numpy()
    ]


def rows_of(sets, *splits):
    """Each row as its class and its exact features, in an order of their own."""
    return sorted(
        (sets.class_names[label], row.numpy().tobytes())
        for split in (getattr(sets, name) for name in splits)
        for label, row in zip(split.labels.tolist(), split.features, strict=True)
    )


def assert_same_sets(one, other):
    for split in ("train", "val", "test"):
        assert rows_of(one, split) == rows_of(other, split)


def noted(sets, *phrases):
    return any(all(phrase in note for phrase in phrases) for note in sets.notes)

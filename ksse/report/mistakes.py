"""The samples that a method got wrong with the widest margin, with their thumbnails."""

import base64
import csv
import heapq
import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from PIL import Image

from ksse.errors import KSSEError
from ksse.report.jobs import Job
from ksse.spreadsheet import original_text

_COUNT = 12
_SIDE = 160  # pixels
_ARRAY_SOURCES = ("Digits", "CIFAR10", "CIFAR100", "FashionMNIST")


@dataclass(frozen=True)
class Mistake:
    name: str
    true_class: str
    predicted_class: str
    margin: float
    thumbnail: str | None  # a JPEG in base64; None for features, or if the image is gone


def confident_mistakes(job: Job, method: str, split: str) -> list[Mistake]:
    path = job.directory.path / "predictions.csv"
    if not path.exists():
        return []
    predicted, margin = f"{method}_class", f"{method}_margin"
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        wrong = (
            row
            for row in csv.DictReader(file)
            if row.get("split") == split and row.get(margin) and row[predicted] != row["true_class"]
        )
        rows = heapq.nlargest(_COUNT, wrong, key=lambda row: float(row[margin]))
    names = [original_text(row["path"]) for row in rows]
    images = _images(job.config, names)
    return [
        Mistake(
            "/".join(PurePath(name).parts[-2:]),
            original_text(row["true_class"]),
            original_text(row[predicted]),
            float(row[margin]),
            _thumbnail(images[name]) if name in images else None,
        )
        for name, row in zip(names, rows, strict=True)
    ]


def _images(config: dict[str, Any], names: list[str]) -> dict[str, Image.Image]:
    kind = config["data"]["_target_"].removeprefix("ksse.data.")
    if not names or kind == "FeatureFile":
        return {}
    with suppress(OSError, KSSEError):
        return _from_arrays(kind, config, names) if kind in _ARRAY_SOURCES else _from_files(names)
    return {}


def _from_files(names: list[str]) -> dict[str, Image.Image]:
    from ksse.data.decoding import Scale, decode
    from ksse.data.images import read_file

    found = {}
    for name in names:
        with suppress(KSSEError):
            reading = read_file(name)
            # At 16 bits, a 12-bit camera's picture would be nearly black.
            bits = max(8, reading.peak.bit_length())
            found[name] = decode(
                io.BytesIO(reading.content), scale=Scale(bit_depth=bits, black_level=0)
            )
    return found


def _from_arrays(kind: str, config: dict[str, Any], names: list[str]) -> dict[str, Image.Image]:
    """Only ksse's own sources are read: a report runs no code that a config names."""
    from ksse import data
    from ksse.data.cache import resolve_cache_dir

    settings = {key: value for key, value in config["data"].items() if key != "_target_"}
    settings |= {} if kind == "Digits" else {"may_download": False}
    source = getattr(data, kind)(**settings).read(resolve_cache_dir(config["cache_dir"]))
    return {
        name: images.load(row)
        for images in (source.train.items, source.test.items)
        for row in range(len(images))
        if (name := images.name(row)) in names
    }


def _thumbnail(image: Image.Image) -> str:
    image.thumbnail((_SIDE, _SIDE))
    encoded = io.BytesIO()
    image.convert("RGB").save(encoded, "JPEG", quality=90)
    return base64.b64encode(encoded.getvalue()).decode("ascii")

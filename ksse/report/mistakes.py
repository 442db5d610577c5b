"""The samples that a method got wrong with the widest margin, with their thumbnails."""

import base64
import csv
import heapq
import io
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from PIL import Image

from ksse.errors import KSSEError
from ksse.report.jobs import Job
from ksse.spreadsheet import original_text

_COUNT = 12
_SIDE = 160  # pixels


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
    if not names or config["data"]["_target_"] == "ksse.data.FeatureFile":
        return {}
    from ksse.data.decoding import decode

    found = {}
    for name in names:
        try:
            with Path(name).open("rb") as file:
                found[name] = decode(file)
        except (OSError, KSSEError):
            continue
    return found


def _thumbnail(image: Image.Image) -> str:
    image.thumbnail((_SIDE, _SIDE))
    encoded = io.BytesIO()
    image.convert("RGB").save(encoded, "JPEG", quality=90)
    return base64.b64encode(encoded.getvalue()).decode("ascii")

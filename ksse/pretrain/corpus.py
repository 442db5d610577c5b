"""The images of a pretraining run: which it learns from, and which it must not see."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ksse import digests
from ksse.data.cache import resolve_cache_dir
from ksse.data.decoding import UnreadableImageError
from ksse.data.images import ImageArray, ImageChain, Images, unreadable
from ksse.data.pool import Pool, report_skipped
from ksse.data.sources.base import Source
from ksse.data.splits import check_validation, keep_labels, with_validation
from ksse.data.survey import Survey
from ksse.errors import InputError
from ksse.memory import in_chunks
from ksse.runs.run import Run

# Small images of one shape are kept in memory, and cropped a batch at a time.
_MEMORY_BYTES = 2 << 30
_MEMORY_SIDE = 128


@dataclass(frozen=True)
class Corpus:
    images: Images
    rows: dict[str, np.ndarray]  # pretrain, train, val and, where there is one, test
    labels: np.ndarray  # positions in `classes`; -1 where there is none
    classes: list[str]
    contents: np.ndarray  # digests of pixels
    notes: list[str]

    @property
    def small_side(self) -> int | None:
        """The images' longer side, if they are all small and of one shape."""
        return max(self.images.pixels.shape[1:3]) if isinstance(self.images, ImageArray) else None

    def train_sample(self, limit: int | None, seed: int) -> np.ndarray:
        """About `limit` training rows, equally many of each class."""
        rows = self.rows["train"]
        if limit is None or len(rows) <= limit:
            return rows
        per_class = max(2, limit // len(self.classes))
        return rows[keep_labels(self.contents[rows], self.labels[rows], per_class, seed)]


def read_corpus(
    source: Source,
    run: Run,
    cache_dir: str | None,
    seed: int,
    fraction: float,
    limit: int,
    bit_depth: int | None = None,
    black_level: int | None = None,
) -> Corpus:
    """Validation takes `fraction` of train, up to `limit` images, unless the source has its own."""
    check_validation(fraction, limit)
    cache = resolve_cache_dir(cache_dir)
    data = source.read(cache)
    pool = Pool.of(data)
    if not all(isinstance(part, Images) for part in pool.items.values()):
        raise InputError("pretraining needs images, but this data set holds ready features")
    pool.log_summary("images")
    images = ImageChain(list(pool.items.values()))
    survey = Survey(images, cache, data.skip_corrupt)
    survey.read_all()
    survey.held.clear()
    survey.use_scale(bit_depth, black_level)
    keys, labels = digests.to_tensor(survey.keys), torch.from_numpy(pool.labels)
    run.check_data(identity := digests.fingerprint(keys, labels, images.starts))
    decoded = run.stage(
        "images", lambda: _decode_all(images, data.skip_corrupt), shared_by=identity
    )
    contents = digests.from_tensor(decoded["contents"])
    readable = contents != b""
    notes = [*data.notes, *survey.notes()]
    if decoded["skipped"]:
        notes.append(report_skipped(decoded["skipped"]))
        pool = pool.keeping(readable)

    if "test" not in pool.rows and len(pool.class_names) > 1:
        pool = pool.with_test(contents)  # the images that a later run is tested on
    rows = dict(pool.rows)
    if "val" not in rows:
        rows = with_validation(rows, contents, pool.labels, fraction, limit, seed)
    if len(rows["train"]) < 2 or not len(rows["val"]):
        raise InputError("too few images: pretraining needs two to learn from and one to hold out")

    offered = np.concatenate([rows["train"], rows.pop("unlabelled", rows["train"][:0])])
    hidden = np.concatenate([rows["val"], rows.get("test", rows["val"])])
    rows["pretrain"] = offered[digests.positions(contents[offered], contents[hidden]) < 0]
    if copies := len(offered) - len(rows["pretrain"]):
        notes.append(f"{copies} image(s) also appear in val or test, and were not pretrained on.")
    if len(rows["pretrain"]) < 2:
        raise InputError("too few images to pretrain on: the training images are in val or test")
    held = _in_memory(images, readable, decoded["shapes"])
    return Corpus(held, rows, pool.labels, pool.class_names, contents, notes)


def _decode_all(images: Images, skip_corrupt: bool) -> dict[str, Any]:
    """Decode everything once, so that a damaged file cannot stop the training later."""
    contents = np.zeros(len(images), digests.DIGEST)
    problems: dict[int, str] = {}
    shapes: set[tuple[int, int]] = set()

    def inspect(rows: np.ndarray) -> int:
        for row in rows.tolist():
            try:
                image = images.load(row)
            except UnreadableImageError as error:
                problems[row] = str(error)
            else:
                contents[row] = digests.pixel_digest(image)
                shapes.add((image.height, image.width))
        return len(rows)

    chunks = in_chunks(np.arange(len(images)))
    progress = tqdm(total=len(images), desc="Decoding images", unit="image", delay=2)
    with progress, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for count in pool.map(inspect, chunks):
            progress.update(count)
    if problems and not skip_corrupt:
        raise unreadable(images, problems)
    return {
        "contents": digests.to_tensor(contents),
        "skipped": [f"{images.name(row)} ({why})" for row, why in sorted(problems.items())],
        "shapes": sorted(shapes)[:2],  # enough to tell whether there is only one
    }


def _in_memory(images: ImageChain, readable: np.ndarray, shapes: list[tuple[int, int]]) -> Images:
    if len(shapes) > 1 or max(shapes[0]) > _MEMORY_SIDE:
        return images
    arrays = [part.pixels for part in images.parts if isinstance(part, ImageArray)]
    if len(arrays) == len(images.parts):
        return ImageArray(np.concatenate(arrays), "pretraining")
    if len(images) * np.prod(shapes[0]) * 3 > _MEMORY_BYTES:
        return images
    pixels = np.zeros((len(images), *shapes[0], 3), np.uint8)
    for row in np.flatnonzero(readable).tolist():
        pixels[row] = np.asarray(images.load(row))
    return ImageArray(pixels, "pretraining")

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
from ksse.data.sources.base import Source
from ksse.data.splits import check_validation, keep_labels, with_test, with_validation
from ksse.errors import InputError
from ksse.features.dataset import report_skipped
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
    source: Source, run: Run, cache_dir: str | None, seed: int, fraction: float, limit: int
) -> Corpus:
    """Validation takes `fraction` of train, up to `limit` images, unless the source has its own."""
    check_validation(fraction, limit)
    cache = resolve_cache_dir(cache_dir)
    data = source.read(cache)
    splits = {"train": data.train, "val": data.val, "test": data.test}
    names = np.concatenate([samples.labels for samples in splits.values() if samples])
    parts: dict[str, Any] = {split: samples.items for split, samples in splits.items() if samples}
    if data.unlabelled is not None:
        parts["unlabelled"] = data.unlabelled
    if not all(isinstance(part, Images) for part in parts.values()):
        raise InputError("pretraining needs images, but this data set holds ready features")
    images = ImageChain(list(parts.values()))
    classes, numbers = np.unique(names, return_inverse=True)
    labels = np.concatenate([numbers, np.full(len(images) - len(numbers), -1)])

    keys, problems = images.keys(cache)
    if problems and not data.skip_corrupt:
        raise unreadable(images, problems)
    identity = digests.fingerprint(digests.to_tensor(keys), torch.from_numpy(labels), images.starts)
    run.check_data(identity)
    survey = run.stage("images", lambda: _survey(images, data.skip_corrupt), shared_by=identity)
    contents = digests.from_tensor(survey["contents"])
    readable = contents != b""
    notes = [*data.notes, *([report_skipped(survey["skipped"])] if survey["skipped"] else [])]

    rows = {
        split: start + np.flatnonzero(readable[start:stop])
        for split, start, stop in zip(parts, images.starts, images.starts[1:], strict=False)
    }

    if len(rows["train"]) and "test" not in rows and len(classes) > 1:
        rows = with_test(rows, contents, labels)  # the images that a later run is tested on
    if len(rows["train"]) and "val" not in rows:
        rows = with_validation(rows, contents, labels, fraction, limit, seed)
    if len(rows["train"]) < 2 or not len(rows["val"]):
        raise InputError("too few images: pretraining needs two to learn from and one to hold out")

    offered = np.concatenate([rows["train"], rows.pop("unlabelled", rows["train"][:0])])
    hidden = np.concatenate([rows["val"], rows.get("test", rows["val"])])
    rows["pretrain"] = offered[digests.positions(contents[offered], contents[hidden]) < 0]
    if copies := len(offered) - len(rows["pretrain"]):
        notes.append(f"{copies} image(s) also appear in val or test, and were not pretrained on.")
    if len(rows["pretrain"]) < 2:
        raise InputError("too few images to pretrain on: the training images are in val or test")
    class_names = [str(name) for name in classes.tolist()]
    held = _in_memory(images, readable, survey["shapes"])
    return Corpus(held, rows, labels, class_names, contents, notes)


def _survey(images: Images, skip_corrupt: bool) -> dict[str, Any]:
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

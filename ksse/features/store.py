"""One backbone's features, in shards that are written once and never changed.

A shard is an .npy file of float32 rows, and a manifest that says which image each row belongs
to. The manifest is written last, so a shard counts only once it is whole. Writers share no
file and need no lock.
"""

import logging
import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from ksse import digests
from ksse.data.backbone import Backbone
from ksse.errors import InputError
from ksse.memory import in_chunks, require_memory
from ksse.storage import Format, LaterFormatError, atomic_path

logger = logging.getLogger(__name__)

MANIFEST = Format("ksse-feature-manifest", 2, {1: lambda manifest: manifest | {"checksum": None}})
FOLDER_NAME = re.compile(r"(?P<name>.*)-(?P<precision>b?float\d\d)-(?P<key>[0-9a-f]{32})")


class FeatureOverflowError(InputError):
    """The features are NaN or infinite."""


class FeatureStore:
    def __init__(self, cache_dir: Path, backbone: Backbone) -> None:
        """`backbone` is resolved."""
        self.backbone = backbone
        key = digests.fingerprint(1, backbone.identity())
        title = re.sub(r"[^\w.]+", "-", backbone.name)[-60:]
        self.folder = cache_dir / "features" / f"{title}-{backbone.precision}-{key}"

    def add(self, keys: np.ndarray, contents: np.ndarray, features: np.ndarray) -> None:
        """`keys` are digests of the images as stored, and `contents` of their decoded pixels."""
        shard = self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.npy"
        features = np.ascontiguousarray(features)
        with atomic_path(shard) as scratch, scratch.open("wb") as file:
            # np.save would report a full disk without its error number.
            header = np.lib.format.header_data_from_array_1_0(features)
            np.lib.format.write_array_header_1_0(file, header)
            file.write(features.data)
        manifest = {"keys": digests.to_tensor(keys), "contents": digests.to_tensor(contents)}
        MANIFEST.save(shard.with_suffix(".pt"), manifest | {"checksum": _checksum(features)})

    def index(self) -> "StoreIndex":
        return StoreIndex(self.folder)

    def overflow(self) -> FeatureOverflowError:
        return FeatureOverflowError(
            f"{self.backbone.name} gives NaN or infinite features in {self.backbone.precision}; "
            "check its weights, or set backbone.precision=float32"
        )

    def mark_used(self) -> None:
        """`ksse cache` prunes by this time."""
        with suppress(OSError):
            os.utime(self.folder)


class StoreIndex:
    """The shards at one moment. Of two rows for one image, the older is always the one read."""

    def __init__(self, folder: Path) -> None:
        self.channels = 0
        self.damaged: list[Path] = []  # manifests
        self._shards: list[Path] = []
        self._checksums: list[str | None] = []
        keys, contents = [np.empty(0, digests.DIGEST)], [np.empty(0, digests.DIGEST)]
        for path in sorted(folder.glob("[0-9]*.pt")):
            try:
                manifest = MANIFEST.load(path)
            except InputError as error:
                logger.warning("Ignoring the unreadable feature shard %s", path.with_suffix(".*"))
                if not isinstance(error, LaterFormatError):
                    self.damaged.append(path)
                continue
            self._shards.append(path.with_suffix(".npy"))
            self._checksums.append(manifest["checksum"])
            keys.append(digests.from_tensor(manifest["keys"]))
            contents.append(digests.from_tensor(manifest["contents"]))
        self._starts = np.cumsum([len(part) for part in keys])
        self._keys, self._contents = np.concatenate(keys), np.concatenate(contents)

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each image's position in the store, or -1."""
        return digests.positions(keys, self._keys)

    def find_sound(self, keys: np.ndarray) -> np.ndarray:
        """As `find`, once the shards that hold the images have passed their checks.

        A shard that fails is deleted, so that its images are extracted again.
        """
        checked: set[int] = set()
        while True:
            positions = self.find(keys)
            numbers = np.searchsorted(self._starts, positions[positions >= 0], side="right") - 1
            needed = set(np.unique(numbers).tolist()) - checked
            checked |= needed
            if all([self.check(number) for number in needed]):  # noqa: C419 (check every one)
                return positions

    def check_all(self) -> int:
        """Delete the damaged shards, and count them."""
        return sum(not self.check(number) for number in range(len(self._shards)))

    def check(self, number: int) -> bool:
        path, rows = self._shards[number], slice(*self._starts[number : number + 2])
        # NumPy parses a header as Python, so a damaged one raises errors of several kinds.
        with suppress(FileNotFoundError, ValueError, EOFError, SyntaxError, TypeError, TokenError):
            shard = np.lib.format.open_memmap(path, "r")
            whole = shard.dtype == np.float32 and len(shard) == rows.stop - rows.start
            if whole and self._checksums[number] in (None, _checksum(shard)):
                self.channels = shard.shape[1]
                return True
        logger.warning("The feature shard %s is damaged, and will be computed again", path)
        self._keys[rows] = b"damaged"
        with suppress(OSError):
            path.with_suffix(".pt").unlink()
            path.unlink()
        return False

    def contents(self, positions: np.ndarray) -> np.ndarray:
        return self._contents[positions]

    def features(self, positions: np.ndarray) -> torch.Tensor:
        """Map one shard at a time, and copy only the rows that are asked for."""
        order = np.argsort(positions)
        cuts = np.searchsorted(positions[order], self._starts)
        require_memory(4 * len(positions) * self.channels, f"{len(positions):,} images' features")
        features = np.empty((len(positions), self.channels), np.float32)
        for number in np.flatnonzero(np.diff(cuts)):
            shard = np.asarray(np.lib.format.open_memmap(self._shards[number], mode="r"))
            for rows in in_chunks(order[cuts[number] : cuts[number + 1]]):
                features[rows] = shard[positions[rows] - self._starts[number]]
        return torch.from_numpy(features)


def _checksum(features: np.ndarray) -> str:
    return digests.fingerprint(features.shape, features)

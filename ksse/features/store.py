"""One backbone's features, in shards that are written once and never changed.

A shard is an .npy file of float32 rows, and a manifest that says which image each row belongs
to. The manifest is written last, so a shard counts only once it is whole. Writers share no
file and need no lock.
"""

import logging
import re
import time
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ksse import digests
from ksse.data.backbone import Backbone
from ksse.errors import InputError
from ksse.memory import in_chunks, require_memory
from ksse.storage import Format, atomic_path

logger = logging.getLogger(__name__)

MANIFEST = Format("ksse-feature-manifest", 1)


class FeatureStore:
    def __init__(self, cache_dir: Path, backbone: Backbone) -> None:
        """`backbone` is resolved. Its weights count by their digest, wherever they came from."""
        self.backbone = backbone
        identity = replace(backbone, weights_path=None, pretrained=True, seed=0).description()
        key = digests.fingerprint(MANIFEST.version, identity)
        title = re.sub(r"[^\w.]+", "-", backbone.name)[-60:]
        self.folder = cache_dir / "features" / f"{title}-{backbone.precision}-{key}"

    def add(self, keys: np.ndarray, contents: np.ndarray, features: np.ndarray) -> None:
        """`keys` are digests of the images as stored, and `contents` of their decoded pixels."""
        shard = self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.npy"
        with atomic_path(shard) as scratch:
            np.save(scratch, features)
        manifest = {"keys": digests.to_tensor(keys), "contents": digests.to_tensor(contents)}
        MANIFEST.save(shard.with_suffix(".pt"), manifest)

    def index(self) -> "StoreIndex":
        return StoreIndex(sorted(self.folder.glob("[0-9]*.pt")))


class StoreIndex:
    """The shards at one moment. Of two rows for one image, the older is always the one read."""

    def __init__(self, manifests: list[Path]) -> None:
        self.channels = 0
        self._shards: list[Path] = []
        keys, contents = [np.empty(0, digests.DIGEST)], [np.empty(0, digests.DIGEST)]
        for path in manifests:
            try:
                manifest = MANIFEST.load(path)
                self.channels = np.lib.format.open_memmap(path.with_suffix(".npy"), "r").shape[1]
            except (InputError, OSError, ValueError):
                logger.warning("Ignoring the damaged feature shard %s", path.with_suffix(".*"))
                continue
            self._shards.append(path.with_suffix(".npy"))
            keys.append(digests.from_tensor(manifest["keys"]))
            contents.append(digests.from_tensor(manifest["contents"]))
        self._starts = np.cumsum([len(part) for part in keys])
        self._keys, self._contents = np.concatenate(keys), np.concatenate(contents)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each image's position in the store, or -1."""
        return digests.positions(keys, self._keys)

    def contents(self, positions: np.ndarray) -> np.ndarray:
        return self._contents[positions]

    def features(self, positions: np.ndarray) -> torch.Tensor:
        """Map one shard at a time, and copy only the rows that are asked for."""
        order = np.argsort(positions)
        cuts = np.searchsorted(positions[order], self._starts)
        require_memory(4 * len(positions) * self.channels, f"{len(positions):,} images' features")
        features = np.empty((len(positions), self.channels), np.float32)
        for number in np.flatnonzero(np.diff(cuts)):
            shard = np.lib.format.open_memmap(self._shards[number], mode="r")
            for rows in in_chunks(order[cuts[number] : cuts[number + 1]]):
                features[rows] = shard[positions[rows] - self._starts[number]]
        return torch.from_numpy(features)

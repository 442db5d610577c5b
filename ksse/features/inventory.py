"""What the cache holds, and the removal of what is no longer wanted."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ksse.errors import InputError
from ksse.features.store import FOLDER_NAME, StoreIndex

# The cache may share a folder with the user's own files, so only these count as ksse's.
_SMALL_PARTS = {
    "backbones": "backbone records and carried weights",
    "files": "digests of image files",
}
_DIGEST_NAME = re.compile(r"[0-9a-f]{32}")
_DATASETS = re.compile(r"CIFAR100?\.pt|cifar-100?-(python|batches-py)(\.tar\.gz)?|FashionMNIST")


@dataclass(frozen=True)
class Entry:
    id: str
    title: str
    paths: list[Path]
    is_features: bool = False

    @property
    def size(self) -> int:
        files = (f for path in self.paths for f in (path, *path.rglob("*")) if f.is_file())
        return sum(file.stat().st_size for file in files)

    @property
    def last_used(self) -> float:
        return max(path.stat().st_mtime for path in self.paths)

    def images(self) -> int | None:
        return len(StoreIndex(self.paths[0])) if self.is_features else None

    def matches(self, name: str) -> bool:
        """By the start of its id, or of its backbone's name."""
        return self.id.startswith(name) or (self.is_features and self.title.startswith(name))

    def remove(self) -> None:
        for path in self.paths:
            _remove(path)


def entries(cache_dir: Path) -> list[Entry]:
    found = [
        Entry(name["key"][:8], f"{name['name']} in {name['precision']}", [folder], True)
        for folder in sorted(cache_dir.glob("features/*/"))
        if (name := FOLDER_NAME.fullmatch(folder.name))
    ]
    for part, title in _SMALL_PARTS.items():
        paths = [path for path in cache_dir.glob(f"{part}/*") if _DIGEST_NAME.match(path.name)]
        found.append(Entry(part, title, paths))
    downloads = [path for path in cache_dir.glob("datasets/*") if _DATASETS.fullmatch(path.name)]
    found.append(Entry("datasets", "downloaded data sets", downloads))
    return [entry for entry in found if entry.paths]


def refuse_if_busy(cache_dir: Path) -> None:
    for path in cache_dir.glob("locks/*.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            raise InputError(
                f"a job is writing to {cache_dir}; prune it once that has ended"
            ) from None


def remove_leftovers(cache_dir: Path) -> int:
    """Delete what killed jobs left half written, and shards that fail their checks. Counts them."""
    stores = [entry.paths[0] for entry in entries(cache_dir) if entry.is_features]
    folders = [*stores, *(cache_dir / name for name in (*_SMALL_PARTS, "datasets", "locks"))]
    leftovers = [path for folder in folders for path in folder.glob(".partial-*")]
    failed = 0
    for store in stores:
        index = StoreIndex(store)
        failed += index.check_all()
        shards = store.glob("[0-9]*.npy")
        leftovers += index.damaged + [
            shard
            for shard in shards
            if not (m := shard.with_suffix(".pt")).exists() or m in index.damaged
        ]
    for path in leftovers:
        _remove(path)
    return failed + len(leftovers)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

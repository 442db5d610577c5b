"""Sequences of images, in files or in memory, each known by a digest of its content."""

import io
import os
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image
from tqdm import tqdm

from ksse import digests
from ksse.data.cache import exclusively
from ksse.data.decoding import UnreadableImageError, check_header, decode, read_image_file
from ksse.errors import InputError
from ksse.memory import in_chunks
from ksse.storage import Format

FILE_DIGESTS = Format("ksse-file-digests", 1)

# A file can change again within one tick of a file system's clock and keep its time stamps.
SETTLING_NANOSECONDS = 2 * 10**9


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What a message calls this image."""

    @abstractmethod
    def load(self, row: int, key: bytes | None = None, full_size: bool = False) -> Image.Image:
        """The image as RGB. Given its key, this fails if the content no longer matches.

        Unless `full_size`, a large photo may come reduced, to no less than `DRAFT_SIDE`.
        """

    @abstractmethod
    def keys(self, cache_dir: Path) -> tuple[np.ndarray, dict[int, str]]:
        """A digest of each image as it is stored, and by row, why some cannot be read."""


class ImageArray(Images):
    def __init__(self, pixels: np.ndarray, title: str) -> None:
        self.pixels = np.ascontiguousarray(pixels)  # (N, H, W) or (N, H, W, 3), uint8
        self.title = title

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, row: int) -> str:
        return f"{self.title} image {row}"

    def load(self, row: int, key: bytes | None = None, full_size: bool = False) -> Image.Image:
        return Image.fromarray(self.pixels[row]).convert("RGB")

    def keys(self, cache_dir: Path) -> tuple[np.ndarray, dict[int, str]]:
        shape = str(self.pixels.shape[1:]).encode()
        found = (xxhash.xxh3_128_digest(shape + image.tobytes()) for image in self.pixels)
        return digests.digest_array(found), {}


class ImageFiles(Images):
    """Paths are strings because building a million Path objects takes seconds."""

    def __init__(self, paths: Sequence[str], origin: str) -> None:
        self.paths = paths
        self.origin = origin  # names this listing, so that its digests are found again

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, row: int) -> str:
        return self.paths[row]

    def load(self, row: int, key: bytes | None = None, full_size: bool = False) -> Image.Image:
        content = read_image_file(self.paths[row])
        # NumPy drops a digest's trailing zero bytes.
        if key is not None and xxhash.xxh3_128_digest(content).rstrip(b"\0") != key:
            raise InputError(f"{self.paths[row]} changed while ksse was reading; run again")
        return decode(io.BytesIO(content), full_size)

    def keys(self, cache_dir: Path) -> tuple[np.ndarray, dict[int, str]]:
        """Read only the files whose path, size, inode or time stamps are new."""
        name = digests.fingerprint(self.origin)
        record = cache_dir / "files" / f"{name}.pt"
        settled_before = time.time_ns() - SETTLING_NANOSECONDS
        stamps = digests.digest_array(_stamp(path, settled_before) for path in self.paths)
        keys = _recall(record, stamps)
        if not (keys == b"").any():
            return keys, {}
        with exclusively(cache_dir, name, "checking the same files"):
            keys = _recall(record, stamps)
            problems = self._read_unknown(keys)
            lasting = (stamps != b"") & (keys != b"")
            columns = {"stamps": stamps[lasting], "keys": keys[lasting]}
            FILE_DIGESTS.save(record, {k: digests.to_tensor(v) for k, v in columns.items()})
        return keys, problems

    def _read_unknown(self, keys: np.ndarray) -> dict[int, str]:
        problems: dict[int, str] = {}

        def read(rows: np.ndarray) -> int:
            for row in rows.tolist():
                try:
                    # One read: each further system call would hand the GIL round the threads.
                    content = read_image_file(self.paths[row])
                    check_header(io.BytesIO(content))
                    keys[row] = xxhash.xxh3_128_digest(content)
                except UnreadableImageError as error:
                    problems[row] = str(error)
            return len(rows)

        unknown = np.flatnonzero(keys == b"")
        progress = tqdm(total=len(unknown), desc="Checking images", unit="image", delay=2)
        # Threads hide the latency of a cluster's file system.
        with progress, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            for count in pool.map(read, in_chunks(unknown)):
                progress.update(count)
        return problems


class ImageChain(Images):
    """Several sequences, one after another."""

    def __init__(self, parts: Sequence[Images]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(len(part) for part in parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def name(self, row: int) -> str:
        part, row = self._locate(row)
        return part.name(row)

    def load(self, row: int, key: bytes | None = None, full_size: bool = False) -> Image.Image:
        part, row = self._locate(row)
        return part.load(row, key, full_size)

    def keys(self, cache_dir: Path) -> tuple[np.ndarray, dict[int, str]]:
        keys, problems = [], {}
        for start, part in zip(self.starts, self.parts, strict=False):
            part_keys, part_problems = part.keys(cache_dir)
            keys.append(part_keys)
            problems.update({start + row: why for row, why in part_problems.items()})
        return np.concatenate(keys), problems

    def _locate(self, row: int) -> tuple[Images, int]:
        number = bisect_right(self.starts, row) - 1
        return self.parts[number], row - self.starts[number]


def unreadable(images: Images, problems: dict[int, str]) -> InputError:
    named = [f"{images.name(row)}: {problems[row]}" for row in sorted(problems)[:3]]
    more = f"; and {len(problems) - len(named)} more" if len(problems) > len(named) else ""
    return InputError(
        f"cannot read {'; '.join(named)}{more}. To leave such images out, "
        "set data.skip_corrupt=true (for predict, --skip-corrupt)"
    )


def _stamp(path: str, settled_before: int) -> bytes:
    """Changes whenever the file does: unlike mtime, ctime cannot be set back. Empty if unsure."""
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        if status.st_ctime_ns < settled_before:
            facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return xxhash.xxh3_128_digest(b"%d %d %d %d " % facts + os.fsencode(path))
    return b""


def _recall(record: Path, stamps: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(stamps), digests.DIGEST)
    with suppress(InputError):  # A missing or damaged record only costs a second reading.
        saved = FILE_DIGESTS.load(record)
        known, known_keys = digests.from_tensor(saved["stamps"]), digests.from_tensor(saved["keys"])
        if np.array_equal(known, stamps):
            return known_keys.copy()
        found = digests.positions(stamps, known)
        keys[found >= 0] = known_keys[found[found >= 0]]
    return keys

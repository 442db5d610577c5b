"""What is known of each image before it is decoded: its digest, its bit depth, or its fault."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from ksse import digests
from ksse.data.cache import exclusively
from ksse.data.decoding import Scale, UnreadableImageError
from ksse.data.images import ImageChain, ImageFiles, Images, Reading, unreadable
from ksse.errors import InputError
from ksse.memory import in_chunks
from ksse.storage import Format


def _without_depths(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not note bit depths or pages. A file with 0 pages is read once more."""
    unknown = torch.zeros(len(record["keys"]), dtype=torch.int32)
    return record | {"peaks": unknown, "pages": unknown}


def _without_floors(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 did not note darkest values, so its 16-bit files are read once more."""
    pages = record["pages"] * (record["peaks"] == 0)
    return record | {"floors": torch.zeros_like(pages), "pages": pages}


FILE_DIGESTS = Format("ksse-file-digests", 3, {1: _without_depths, 2: _without_floors})
_COUNTS = {"floor": "floors", "peak": "peaks", "pages": "pages"}  # each with its stored name
FACTS = np.dtype([("key", digests.DIGEST), *((name, np.int32) for name in _COUNTS)])

# Values whose range is this many bits short of their size sit on an offset, as in CT scans.
_OFFSET_BITS = 3
_DARK = 16  # An image is nearly black if its peak is this many times under white.

# A file can change again within one tick of a file system's clock and keep its time stamps.
SETTLING_NANOSECONDS = 2 * 10**9

# This much of new images is read and kept before extraction. Most data sets fit, and so are
# checked at once. Of a larger one it is a sample, and the rest is read as it is extracted.
READ_AHEAD_BYTES = 256 << 20


class Survey:
    """A file is read only if its path, size, inode or time stamps are new."""

    def __init__(self, images: Images, cache_dir: Path, skip_corrupt: bool) -> None:
        self.images = ImageChain(images.leaves())
        self.cache_dir, self.skip_corrupt = cache_dir, skip_corrupt
        self.facts = np.zeros(len(images), FACTS)  # 0 pages: not read yet
        self.problems: dict[int, str] = {}
        self.held: dict[int, Reading] = {}
        self.sample = np.empty(0, np.int64)  # the rows that were read ahead
        self._room = READ_AHEAD_BYTES
        settled_before = time.time_ns() - SETTLING_NANOSECONDS
        self._records = [
            (
                cache_dir / "files" / f"{digests.fingerprint(part.origin)}.pt",
                self.facts[start : start + len(part)],
                digests.digest_array(_stamp(path, settled_before) for path in part.paths),
            )
            for start, part in zip(self.images.starts, self.images.parts, strict=False)
            if isinstance(part, ImageFiles)
        ]
        self.recall()

    @property
    def keys(self) -> np.ndarray:
        """A digest of each image as it is stored; empty if it is unread or unreadable."""
        return self.facts["key"]

    def unread(self) -> np.ndarray:
        unread = self.facts["pages"] == 0
        unread[list(self.problems)] = False
        return np.flatnonzero(unread)

    def read_ahead(self) -> None:
        rows = np.random.default_rng(0).permutation(self.unread())
        self._read(rows, everything=False)
        self.sample = rows[self.facts["pages"][rows] > 0]

    def read_all(self) -> None:
        self._read(self.unread(), everything=True)

    def add_problem(self, row: int, why: str) -> None:
        self.problems[row] = why
        self._refuse_problems()

    def skipped(self) -> dict[int, str]:
        return {r: f"{self.images.name(r)} ({why})" for r, why in sorted(self.problems.items())}

    def use_scale(self, bit_depth: int | None, black_level: int | None = None) -> Scale | None:
        """Put all 16-bit images on one scale. None if none was given, and there are none."""
        if bit_depth is not None:
            scale = Scale(bit_depth, black_level or 0)
        elif self.facts["peak"].any():
            self.read_all()
            scale = self._measured_scale(black_level)
        else:
            return None
        for part in self.images.parts:
            part.scale = scale
        return scale

    def _measured_scale(self, black: int | None) -> Scale:
        deep = self.facts[self.facts["peak"] > 0]
        floor, peak = int(deep["floor"].min()), int(deep["peak"].max())
        if black is None:
            black = (
                floor if floor < peak and _bits(peak - floor) <= _bits(peak) - _OFFSET_BITS else 0
            )
        bits, typical = _bits(peak - black), int(np.median(deep["peak"])) - black
        if bits > 8 and 1 < typical < 2**bits // _DARK:
            offset = f" (with backbone.black_level={black})" if black else ""
            raise InputError(
                f"{self.images.name(int(self.facts['peak'].argmax()))} uses {bits} bits, and on "
                "that scale most 16-bit images would be nearly black; set "
                f"backbone.bit_depth={bits}, or {_bits(typical)} to clip the brighter ones{offset}"
            )
        return Scale(bits, black)

    def notes(self) -> list[str]:
        notes = []
        (bits, black), pages = self.images.parts[0].scale, self.facts["pages"]
        peaks = self.facts["peak"][self.facts["peak"] > 0] - black
        if len(peaks) and (bits < 16 or black):
            offset = f"{black} as black (backbone.black_level) and " if black else ""
            notes.append(
                f"{len(peaks):,} 16-bit image(s) were read as {bits}-bit, with {offset}"
                f"{black + 2**bits - 1} as white (backbone.bit_depth)."
            )
        if brighter := np.count_nonzero(peaks >= 2**bits):
            notes.append(f"{brighter:,} image(s) have brighter pixels, which were clipped.")
        if dark := np.count_nonzero((peaks != 1) & (peaks < 2**bits // _DARK)):
            notes.append(
                f"{dark:,} 16-bit image(s) are nearly black on the set's scale of {bits} bits "
                "(backbone.bit_depth)."
            )
        if len(stacks := np.flatnonzero(pages > 1)):
            notes.append(
                f"Left out {(pages[stacks] - 1).sum():,} later page(s) or frame(s) of "
                f"{len(stacks):,} file(s), such as {self.images.name(stacks[0])}: only the first "
                "is used. Save each page as a file to use them all."
            )
        return notes

    def recall(self) -> None:
        """Take in what earlier jobs noted of the same files."""
        for record, facts, stamps in self._records:
            with suppress(InputError):  # A missing or damaged record only costs a second reading.
                saved = FILE_DIGESTS.load(record)
                known = digests.from_tensor(saved["stamps"])
                same = np.array_equal(known, stamps)
                found = np.arange(len(known)) if same else digests.positions(stamps, known)
                rows = np.flatnonzero((found >= 0) & (facts["pages"] == 0))
                rows = rows[saved["pages"].numpy()[found[rows]] > 0]
                facts["key"][rows] = digests.from_tensor(saved["keys"])[found[rows]]
                for name, stored in _COUNTS.items():
                    facts[name][rows] = saved[stored].numpy()[found[rows]]

    def remember(self) -> None:
        for record, facts, stamps in self._records:
            lasting = (stamps != b"") & (facts["pages"] > 0)
            content = {
                "stamps": digests.to_tensor(stamps[lasting]),
                "keys": digests.to_tensor(facts["key"][lasting]),
                **{stored: torch.from_numpy(facts[n][lasting]) for n, stored in _COUNTS.items()},
            }
            FILE_DIGESTS.save(record, content)

    def _read(self, rows: np.ndarray, everything: bool) -> None:
        if len(rows) == 0:
            return

        def read(chunk: np.ndarray) -> int:
            for row in chunk.tolist():
                if self._room <= 0 and not everything:
                    break
                try:
                    reading = self.images.read(row)
                except UnreadableImageError as error:
                    self.problems[row] = str(error)
                    continue
                self.facts[row] = reading.facts
                if reading.size and self._room > 0:
                    self.held[row] = reading
                    self._room -= reading.size
            return len(chunk)

        name = digests.fingerprint("survey", self.images.origin)
        # Threads hide a network file system's latency. A user's Dataset may not be thread-safe.
        threads = (
            min(16, os.cpu_count() or 1) if len(self._records) == len(self.images.parts) else 0
        )
        with exclusively(self.cache_dir, name, "checking the same files"):
            self.recall()
            rows = rows[self.facts["pages"][rows] == 0]
            progress = tqdm(
                total=len(rows), desc="Checking images", unit="image", delay=2, leave=False
            )
            with progress, ThreadPoolExecutor(threads or 1) as pool:
                for count in (pool.map if threads else map)(read, in_chunks(rows)):
                    progress.update(count)
            self.remember()
        self._refuse_problems()

    def _refuse_problems(self) -> None:
        if self.problems and not self.skip_corrupt:
            raise unreadable(self.images, self.problems)


def _bits(value: int) -> int:
    return max(8, max(value, 0).bit_length())


def _stamp(path: str, settled_before: int) -> bytes:
    """Changes whenever the file does: unlike mtime, ctime cannot be set back. Empty if unsure."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return b""
    if status.st_ctime_ns >= settled_before:
        return b""
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxhash.xxh3_128_digest(b"%d %d %d %d " % facts + os.fsencode(path))

"""128-bit digests, by which images and rows are known whatever their name or position."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from ksse.arrays import row_chunks

DIGEST = np.dtype("S16")
_VALUES_IN_CACHE = 1 << 15


def digest_array(digests: Iterable[bytes]) -> np.ndarray:
    return np.array(list(digests), dtype=DIGEST)


def to_tensor(digests: np.ndarray) -> torch.Tensor:
    """Digests as they are stored: (N, 16) bytes."""
    return torch.from_numpy(digests.copy().view(np.uint8).reshape(-1, DIGEST.itemsize))


def from_tensor(stored: torch.Tensor) -> np.ndarray:
    return stored.numpy().reshape(-1).view(DIGEST)


def positions(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each wanted digest first appears among the known ones, or -1."""
    if len(known) == 0:
        return np.full(len(wanted), -1)
    order = np.argsort(known, kind="stable")
    nearest = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
    return np.where(known[nearest] == wanted, nearest, -1)


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def pixel_digest(image: Image.Image) -> bytes:
    """Equal for one picture in any lossless format, since it is taken after decoding."""
    digest = xxhash.xxh3_128(b"%d %d " % image.size)
    digest.update(image.tobytes())
    return digest.digest()


def row_hashes(features: torch.Tensor, seed: int) -> np.ndarray:
    """A seeded digest of each row.

    Rows are hashed as float64 with one kind of zero, so equal values hash alike in any dtype.
    """
    step = max(1, _VALUES_IN_CACHE // features.shape[1])
    buffer = np.empty((min(step, len(features)), features.shape[1]))
    rows, digests = [row.data for row in buffer], list[bytes]()
    for chunk in row_chunks(features):
        values = chunk.to("cpu", torch.promote_types(chunk.dtype, torch.float32)).numpy()
        for start in range(0, len(values), step):
            part = values[start : start + step]
            np.add(part, 0.0, out=buffer[: len(part)])
            digests += [xxhash.xxh3_128_digest(row, seed) for row in rows[: len(part)]]
    return np.frombuffer(bytearray().join(digests), dtype=DIGEST)


def fingerprint(*parts: Any) -> str:
    """One hexadecimal digest of tensors, arrays and JSON values, in order."""
    digest = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(part).data)
        elif isinstance(part, torch.Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            flat = part.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
    return digest.hexdigest()

"""Atomic, versioned files that load without running code."""

import json
import mmap
import os
import pickle
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ksse.errors import InputError

_CHECKSUM_MARK = b"ksse xxh3-128 "
_CHECKSUM_BYTES = len(_CHECKSUM_MARK) + 32
_READ_ERRORS = (
    *(ValueError, RuntimeError, EOFError, OSError, KeyError, IndexError),
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error),
)


class LaterFormatError(InputError):
    """A sound file that this release is too old to read."""


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Format:
    """A kind of stored file: a mapping stamped with its `format` name and `version`.

    A `.json` path holds plain types. Any other holds tensors too, as a weights-only torch file.
    `migrations[v]` turns the content of version v into that of version v + 1, as it is read.
    """

    name: str
    version: int
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] = field(
        default_factory=dict
    )

    def save(self, path: Path, content: Mapping[str, Any]) -> None:
        stamped = {"format": self.name, "version": self.version, **content}
        if path.suffix == ".json":
            write_text(path, json.dumps(stamped, indent=1, allow_nan=False) + "\n")
            return
        import torch

        with atomic_path(path) as scratch, scratch.open("wb+") as file:
            try:
                torch.save(stamped, file)
            except RuntimeError as error:  # torch reports a failed write as a fault of its archive.
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None
            _append_checksum(file)

    def load(self, path: Path) -> dict[str, Any]:
        try:
            content = self._read(path)
        except FileNotFoundError:
            raise InputError(f"{path} does not exist") from None
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise InputError(f"{path} is not a readable {self.name} file") from error
        if not isinstance(content, dict) or content.pop("format", None) != self.name:
            raise InputError(f"{path} is not a {self.name} file")
        version = content.pop("version", None)
        while isinstance(version, int) and version in self.migrations:
            content, version = self.migrations[version](content), version + 1
        if version != self.version:
            raise LaterFormatError(
                f"{path} has {self.name} format version {version}, but this release reads "
                f"version {self.version}; upgrade ksse"
            )
        return content

    @staticmethod
    def _read(path: Path) -> Any:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        import torch

        if not _is_intact(path):
            raise InputError(
                f"{path} is damaged: its checksum does not match; "
                "restore it from a copy, or compute it again"
            )
        return torch.load(path, map_location="cpu", weights_only=True)


def _digest(file: BinaryIO, length: int) -> bytes:
    with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as content:
        return _CHECKSUM_MARK + xxhash.xxh3_128_hexdigest(content).encode()


def _append_checksum(file: BinaryIO) -> None:
    """A torch file is a zip archive, and its comment takes a digest of every byte before it."""
    file.seek(-2, os.SEEK_END)  # the comment's length
    file.write(_CHECKSUM_BYTES.to_bytes(2, "little"))
    file.flush()
    file.write(_digest(file, file.tell()))


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
        file.seek(max(0, length))
        if (comment := file.read()).startswith(_CHECKSUM_MARK):
            return comment == _digest(file, length)
        # An earlier release wrote no comment. Each member has a CRC, which torch does not check.
        with zipfile.ZipFile(file) as archive:
            return not archive.comment and archive.testzip() is None

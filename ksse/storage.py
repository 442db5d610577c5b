"""Atomic, versioned files that load without running code."""

import json
import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ksse.errors import InputError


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

        with atomic_path(path) as scratch, scratch.open("wb") as file:
            torch.save(stamped, file)

    def load(self, path: Path) -> dict[str, Any]:
        try:
            content = self._read(path)
        except FileNotFoundError:
            raise InputError(f"{path} does not exist") from None
        except (ValueError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise InputError(f"{path} is not a readable {self.name} file") from error
        if not isinstance(content, dict) or content.pop("format", None) != self.name:
            raise InputError(f"{path} is not a {self.name} file")
        version = content.pop("version", None)
        while isinstance(version, int) and version in self.migrations:
            content, version = self.migrations[version](content), version + 1
        if version != self.version:
            raise InputError(
                f"{path} has {self.name} format version {version}, but this release reads "
                f"version {self.version}; upgrade ksse"
            )
        return content

    @staticmethod
    def _read(path: Path) -> Any:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        import torch

        return torch.load(path, map_location="cpu", weights_only=True)

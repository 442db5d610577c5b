"""Find the images under a folder, and count every other file with the reason that it is unused."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ksse.data.decoding import IMAGE_SUFFIXES, holds_image
from ksse.data.images import ImageFiles
from ksse.data.sources.spellings import FILE_KINDS, SYSTEM_FILES, UNCONVERTED_SUFFIXES, UNPACKERS
from ksse.errors import InputError

_REASONS = {
    "hidden": "hidden or system entries",
    "document": "text or data file(s)",
    "archive": "archive(s), which ksse does not open (unpack with {unpackers})",
    "container": "packed data file(s) (save their images as files, or use data=dataset)",
    "video": "video(s) (save their frames as images)",
    "raw": "camera RAW file(s) (convert them to TIFF or JPEG)",
    "other": "picture(s) in a format that ksse does not read (convert them to PNG or TIFF)",
    "unknown": "file(s) that hold no image in a known format",
    "broken": "link(s) to nothing",
    "empty": "empty folder(s)",
    "loop": "link(s) back to a folder above",
}
_CLUTTER = (
    "hidden",
    "document",
    "empty",
    "loop",
)  # no reader of the results needs to know of these
_PICTURES = ("archive", "container", "video", "raw", "other")


class Entries(NamedTuple):
    folders: list[Path]
    images: list[str]
    others: dict[str, list[str]]  # by key of `_REASONS`


class Listing:
    """Lists each folder once, and remembers which folders' images were taken."""

    def __init__(self) -> None:
        self._entries: dict[Path, Entries] = {}
        self._taken: set[Path] = set()
        self._taken_files: set[str] = set()
        self._reasons: dict[Path, str] = {}

    def entries(self, folder: Path) -> Entries:
        if folder not in self._entries:
            self._entries[folder] = _scan(folder)
        return self._entries[folder]

    def walk(self, folder: Path) -> Iterator[tuple[Path, Entries]]:
        yield folder, (entries := self.entries(folder))
        for inner in entries.folders:
            yield from self.walk(inner)

    def holds_images(self, folder: Path) -> bool:
        return any(entries.images for _, entries in self.walk(folder))

    def image_folders(self, folder: Path) -> list[Path]:
        """The subfolders that hold an image at any depth."""
        return [inner for inner in self.entries(folder).folders if self.holds_images(inner)]

    def take(self, folder: Path, nested: bool = True) -> list[str]:
        """The images in `folder`, which now count as used."""
        folders = dict(self.walk(folder)) if nested else {folder: self.entries(folder)}
        self._taken.update(folders)
        return [path for entries in folders.values() for path in entries.images]

    def take_files(self, paths: set[str]) -> None:
        self._taken_files |= paths

    def take_all(self, path: Path) -> ImageFiles:
        """Every image under a folder, or one file."""
        if not path.is_dir():
            refuse_archive(path)
            return ImageFiles([str(path)], f"all of {path}")
        if not (paths := self.take(path)):
            raise InputError(f"{path} holds no images{self.pictures_in(path)}")
        return ImageFiles(paths, f"all of {path}")

    def leave(self, folder: Path, reason: str) -> None:
        self._reasons[folder] = reason

    def pictures_in(self, folder: Path) -> str:
        """For a message about a folder without images: what it holds instead, if anything."""
        others = self._others([folder])
        kind = next((kind for kind in _PICTURES if kind in others), None)
        return f", only {_counted(kind, others[kind])}" if kind else ""

    def account(self, roots: list[Path], notes: list[str]) -> list[str]:
        """Note what was not taken under `roots`. Counts of mere clutter are returned."""
        roots = [root for root in roots if root.is_dir()]
        unused: dict[str, list[str]] = defaultdict(list)
        for folder, entries in self._under(roots).items():
            if folder in self._taken:
                continue
            if images := [path for path in entries.images if path not in self._taken_files]:
                given = (self._reasons[f] for f in (folder, *folder.parents) if f in self._reasons)
                unused[next(given, "in no class folder")] += images
        for reason, paths in unused.items():
            notes.append(f"Left out {len(paths):,} image(s) {reason}, such as {paths[0]}.")
        ignored: list[str] = []
        for kind, paths in self._others(roots).items():
            (ignored if kind in _CLUTTER else notes).append(f"Left out {_counted(kind, paths)}.")
        return ignored

    def _under(self, roots: list[Path]) -> dict[Path, Entries]:
        return {folder: entries for root in roots for folder, entries in self.walk(root)}

    def _others(self, roots: list[Path]) -> dict[str, list[str]]:
        others: dict[str, list[str]] = defaultdict(list)
        for folder, entries in self._under(roots).items():
            if not any(entries):
                others["empty"].append(str(folder))
            for kind, paths in entries.others.items():
                others[kind] += paths
        return others


def list_images(folder: str | Path) -> list[str]:
    """Every image under `folder`: its own by name, then those of each subfolder in turn."""
    return Listing().take(Path(folder).expanduser())


def refuse_archive(path: Path) -> None:
    if FILE_KINDS.get(path.suffix[1:].lower()) == "archive":
        command = _unpacker(path.name)
        raise InputError(f"{path} is an archive; unpack it with {command}, and give the folder")


def _unpacker(path: str) -> str:
    stem, _, suffix = path.lower().rpartition(".")
    return "`tar -xf`" if stem.endswith(".tar") else f"`{UNPACKERS.get(suffix, 'tar -xf')}`"


def _counted(kind: str, paths: list[str]) -> str:
    unpackers = " or ".join(sorted(set(map(_unpacker, paths)))) if kind == "archive" else ""
    return f"{len(paths):,} {_REASONS[kind].format(unpackers=unpackers)}, such as {min(paths)}"


def _scan(folder: Path) -> Entries:
    found: dict[str, list[str]] = defaultdict(list)
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                found[_kind(entry)].append(entry.path)
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    folders = sorted(map(Path, found.pop("folder", [])))
    return Entries(folders, sorted(found.pop("image", [])), dict(found))


def _kind(entry: os.DirEntry[str]) -> str:
    name = entry.name.lower()
    if name[0] == "." or entry.name in SYSTEM_FILES:
        return "hidden"
    if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
        # A broken link to an image is named later, as an unreadable image.
        return "image" if name.endswith(IMAGE_SUFFIXES) else "broken"
    if entry.is_dir():
        return "loop" if entry.is_symlink() and _leads_back(Path(entry)) else "folder"
    if not entry.is_file():
        return "unknown"
    if name.endswith(IMAGE_SUFFIXES):
        return "image"
    suffix = name.rpartition(".")[2] if "." in name else ""
    if suffix in FILE_KINDS:
        return FILE_KINDS[suffix]
    return "image" if holds_image(entry.path) else UNCONVERTED_SUFFIXES.get(suffix, "unknown")


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)

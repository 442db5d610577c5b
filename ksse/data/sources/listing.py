"""Find the images in a folder, past the clutter that systems and editors leave there."""

import logging
import os
from pathlib import Path

import numpy as np

from ksse.data.decoding import IMAGE_SUFFIXES
from ksse.data.images import ImageFiles
from ksse.data.sources.base import Samples, class_name
from ksse.errors import InputError

logger = logging.getLogger(__name__)

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def entries(folder: Path, above: tuple[Path, ...] = ()) -> tuple[list[Path], list[str]]:
    """A folder's visible subfolders and images, sorted. `above` are the folders walked through."""
    folders, images = [], []
    try:
        with os.scandir(folder) as listing:
            visible = [e for e in listing if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    for entry in visible:
        broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
        if not broken and entry.is_dir():
            if not (entry.is_symlink() and _leads_back(Path(entry), (*above, folder))):
                folders.append(Path(entry))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) and (broken or entry.is_file()):
            images.append(entry.path)  # A broken link is named later, as an unreadable image.
        elif broken:
            logger.warning("%s is a link to nothing", entry.path)
    return sorted(folders), sorted(images)


def list_images(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """Every image under `folder`, at any depth."""
    folders, images = entries(folder, above)
    for inner in folders:
        images += list_images(inner, (*above, folder))
    return images


def unlabelled_images(path: Path) -> ImageFiles:
    paths = list_images(path) if path.is_dir() else [str(path)]
    if not paths:
        raise InputError(f"{path} holds no images")
    return ImageFiles(paths, f"all of {path}")


def class_folders(root: Path, notes: list[str], exclude: tuple[Path, ...] = ()) -> Samples:
    """Each subfolder of `root` that holds images is a class, known by its name."""
    folders, loose = entries(root)
    excluded = {path.resolve() for path in exclude}
    classes = [folder for folder in folders if folder.resolve() not in excluded]
    members = [list_images(folder, (root,)) for folder in classes]
    if not any(members):
        hint = "; for a flat folder, list paths and labels and use data=csv" if loose else ""
        raise InputError(f"{root} has no class folders with images in them{hint}")
    if loose:
        notes.append(f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}.")
    labels = np.repeat([class_name(folder.name) for folder in classes], list(map(len, members)))
    paths = [path for images in members for path in images]
    return Samples(ImageFiles(paths, f"classes of {root}"), labels)


def _leads_back(link: Path, walked: tuple[Path, ...]) -> bool:
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in walked)

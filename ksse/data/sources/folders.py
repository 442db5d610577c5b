"""Users' images, labelled by the folders they lie in."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ksse.data.sources.base import (
    SPLIT_NAMES,
    Samples,
    SourceData,
    assign_roles,
    class_name,
    existing_path,
)
from ksse.data.sources.label_files import find_label_file, label_flat_folder
from ksse.data.sources.listing import class_folders, entries, list_images, unlabelled_images
from ksse.errors import InputError


@dataclass(frozen=True)
class FileSource(ABC):
    """What all sources of image files share."""

    path: str | Path
    selection_path: str | Path | None = None
    unlabelled_path: str | Path | None = None
    skip_corrupt: bool = False

    @abstractmethod
    def labelled(self, path: Path, notes: list[str]) -> dict[str, Samples]:
        """The splits found at `path`, under the names train, val and test."""

    def read(self, cache_dir: Path) -> SourceData:
        notes: list[str] = []
        splits = assign_roles(self.labelled(existing_path(self.path, "data.path"), notes), notes)
        extras = self.extra_folders()
        if "selection_path" in extras:
            if "val" in splits:
                notes.append("The data's val split was left out, for data.selection_path.")
            splits["val"] = class_folders(extras["selection_path"], notes)
        unlabelled = extras.get("unlabelled_path")
        return SourceData(
            splits["train"],
            splits.get("val"),
            splits.get("test"),
            unlabelled_images(unlabelled) if unlabelled else None,
            self.skip_corrupt,
            notes,
        )

    def extra_folders(self) -> dict[str, Path]:
        given = {"selection_path": self.selection_path, "unlabelled_path": self.unlabelled_path}
        return {k: existing_path(v, f"data.{k}") for k, v in given.items() if v is not None}


@dataclass(frozen=True)
class Folder(FileSource):
    """Class folders, directly in `path` or under its train, val and test."""

    labels_path: str | Path | None = None  # for a val folder that is flat

    def labelled(self, path: Path, notes: list[str]) -> dict[str, Samples]:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; for a file use data=csv or data=features")
        folders = _split_folders(path) or _decorated_split_folders(path)
        extras = tuple(self.extra_folders().values())
        if "train" not in folders:
            # A class may be called "test", but then it holds images, not classes.
            if any(entries(folder)[0] and not entries(folder)[1] for folder in folders.values()):
                raise InputError(f"{path} has {' and '.join(folders)}, but no train folder")
        elif not _train_is_a_class(path, folders):
            if others := [f for f in entries(path)[0] if f not in (*folders.values(), *extras)]:
                notes.append(f"Left out {len(others)} folder(s) in no split, such as {others[0]}.")
            return self._splits(folders, notes)
        return {"train": class_folders(path, notes, extras)}

    def _splits(self, folders: dict[str, Path], notes: list[str]) -> dict[str, Samples]:
        extras = tuple(self.extra_folders().values())
        train = class_folders(folders.pop("train"), notes, extras)
        classes = sorted(set(train.labels.tolist()))
        splits = {"train": train}
        for split, folder in folders.items():
            if {class_name(inner.name) for inner in entries(folder)[0]} & set(classes):
                splits[split] = class_folders(folder, notes, extras)
            elif not list_images(folder):
                notes.append(f"{folder} holds no images and was left out.")
            elif split == "val":
                splits[split] = label_flat_folder(folder, self._label_file(folder), classes, notes)
            elif entries(folder)[1]:
                notes.append(f"{folder} has no class folders, so no labels, and was left out.")
            else:
                raise InputError(f"no folder in {folder} is named as a class in train")
        return splits

    def _label_file(self, folder: Path) -> Path:
        if self.labels_path is not None:
            return existing_path(self.labels_path, "data.labels_path")
        return find_label_file(folder, existing_path(self.path, "data.path"))


@dataclass(frozen=True)
class ImageNet(Folder):
    """ImageNet or Tiny-ImageNet as unpacked from their archives, or in Kaggle's layout."""

    def labelled(self, path: Path, notes: list[str]) -> dict[str, Samples]:
        kaggle = path / "ILSVRC" / "Data" / "CLS-LOC"
        folders = _split_folders(kaggle if kaggle.is_dir() else path)
        if not {"train", "val"} <= folders.keys():
            raise InputError(f"{path} must hold ImageNet's train and val folders")
        folders.pop("test", None)  # Its labels were never published.
        return self._splits(folders, notes)


def _split_folders(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in entries(root)[0]:
        if split := SPLIT_NAMES.get(folder.name.lower()):
            if split in found:
                raise InputError(f"both {found[split]} and {folder} could be the {split} split")
            found[split] = folder
    return found


def _decorated_split_folders(root: Path) -> dict[str, Path]:
    """seg_train and seg_test hold the same classes, as bullet_train and test_tube do not."""
    named = [
        (SPLIT_NAMES[word], folder)
        for folder in entries(root)[0]
        for word in re.findall("[a-z]+", folder.name.lower())
        if word in SPLIT_NAMES
    ]
    found = dict(named)
    if "train" not in found or len(found) < 2:
        return {}
    inner = {split: {f.name for f in entries(folder)[0]} for split, folder in found.items()}
    if len(inner.pop("train") & set().union(*inner.values())) < 2:
        return {}
    if len(found) < len(named):
        raise InputError(
            f"several folders in {root} could be one split; name them train, val, test"
        )
    return found


def _train_is_a_class(root: Path, splits: dict[str, Path]) -> bool:
    """As in bus/, car/, train/: it stands among other folders, and holds images itself."""
    inner, images = entries(splits["train"])
    has_classes = sum(bool(entries(folder) != ([], [])) for folder in inner[:8]) > 1
    return len(splits) == 1 and len(entries(root)[0]) > 1 and bool(images) and not has_classes

"""Users' images, labelled by the folders they lie in."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np

from ksse.arrays import whole_number
from ksse.data.images import ImageChain, Images
from ksse.data.sources.base import Samples, SourceData, existing_path, switch
from ksse.data.sources.label_files import find_label_file, label_flat_folder
from ksse.data.sources.labelled import LabelledSource, Splits
from ksse.data.sources.labels import as_whole_number
from ksse.data.sources.layout import Layout
from ksse.data.sources.listing import Listing, refuse_archive
from ksse.data.sources.numbering import are_synsets, name_numbers
from ksse.data.sources.spellings import MISSING, means_unlabelled, plain
from ksse.errors import InputError


@dataclass(frozen=True)
class FileSource(LabelledSource, ABC):
    """What all sources of image files share."""

    path: str | Path
    selection_path: str | Path | None = None
    unlabelled_path: str | Path | None = None
    skip_corrupt: bool = False
    _: KW_ONLY
    classes_path: str | Path | None = None  # the classes in the order that a split numbers them
    class_depth: int | str | None = None  # how many levels of folders make up a class's name

    @abstractmethod
    def labelled(self, path: Path, layout: Layout) -> tuple[Splits, list[Path]]:
        """The splits found at `path`, and the folders whose files must all be accounted for."""

    def read(self, cache_dir: Path) -> SourceData:
        switch(self.skip_corrupt, "data.skip_corrupt")
        if self.class_depth not in (None, "all"):
            whole_number(self.class_depth, "data.class_depth")
        path = existing_path(self.path, "data.path")
        refuse_archive(path)
        selection_folder, extra = self.optional("selection_path"), self.optional("unlabelled_path")
        extras = [folder for folder in (selection_folder, extra) if folder]
        notes: list[str] = []
        listing = Listing()
        layout = Layout(listing, notes, extras, self.class_depth, self.skip_corrupt)
        splits, roots = self.labelled(path, layout)
        selection = None
        if selection_folder:
            selection = self.class_split(selection_folder, splits["train"], layout, path)
            if selection is None:
                raise self.no_classes(selection_folder, layout)
        if extra:
            parts = [splits["unlabelled"].items] if "unlabelled" in splits else []
            splits["unlabelled"] = _unlabelled(ImageChain([*parts, listing.take_all(extra)]))  # type: ignore[list-item]
        ignored = listing.account([*roots, *extras], notes)
        return self.assemble(
            splits, notes, selection, skip_corrupt=self.skip_corrupt, ignored=ignored
        )

    def optional(self, key: str) -> Path | None:
        value = getattr(self, key)
        return None if value is None else existing_path(value, f"data.{key}")

    def class_split(
        self, folder: Path, train: Samples, layout: Layout, root: Path
    ) -> Samples | None:
        """The class folders of a held-out split, or None if it has none that train knows."""
        classes = sorted(set(train.labels.tolist()))
        known = {_loosely(name) for name in classes if not _is_mark(name)}
        while True:
            found = layout.classes(folder)
            if known & set(map(_loosely, found)):
                return layout.samples(folder, found)
            key_file = self.optional("classes_path")
            if found and all(map(str.isdigit, found)) and (key_file or are_synsets(classes)):
                numbered = layout.samples(folder, found)  # as ImageNetV2 has them
                return name_numbers(numbered, classes, folder, key_file, [root], layout.notes)
            if len(inner := layout.subfolders(folder)) != 1:
                return None
            folder = inner[0]

    @staticmethod
    def no_classes(folder: Path, layout: Layout) -> InputError:
        if not layout.listing.holds_images(folder):
            return InputError(f"{folder} holds no images{layout.listing.pictures_in(folder)}")
        return InputError(
            f"no folder in {folder} is named as a class in train; if they are numbered, "
            "list the classes in that order in a file, and give it as data.classes_path"
        )


@dataclass(frozen=True)
class Folder(FileSource):
    """Class folders, directly in `path` or under its train, val and test."""

    labels_path: str | Path | None = None  # for a val or test folder that is flat
    _: KW_ONLY
    train_folder: str | Path | None = None  # each from `path`, or absolute
    val_folder: str | Path | None = None
    test_folder: str | Path | None = None

    def labelled(self, path: Path, layout: Layout) -> tuple[Splits, list[Path]]:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder; for a file use data=csv or data=features")
        given = self._given_folders(path)
        layout.excluded |= {f.resolve() for split, f in given.items() if split != "train"}
        top = self.top_folder(path)
        root, folders = layout.splits(top, given)
        roots = [top, *given.values()]
        self.check_folders(folders, path, layout)
        if folders == {"train": root} and (inside := layout.splits_inside_classes(root)):
            return inside, roots
        train = layout.unwrapped(folders.pop("train"))
        splits = {"train": layout.samples(train, layout.classes(train))}
        label_file = self.optional("labels_path")
        for split, folder in sorted(folders.items(), reverse=True):  # val takes the label file
            if split == "unlabelled":
                splits[split] = _unlabelled(layout.listing.take_all(folder))
            elif samples := self.class_split(folder, splits["train"], layout, path):
                splits[split] = samples
            elif len(layout.subfolders(layout.unwrapped(folder))) > 1 and not label_file:
                raise self.no_classes(folder, layout)
            elif split == "val" or label_file:
                places = [path, root, folder.parent, folder]
                splits[split] = label_flat_folder(
                    layout.listing.take_all(folder),
                    label_file or find_label_file(folder, places),
                    sorted(set(splits["train"].labels.tolist())),
                    self.optional("classes_path"),
                    layout.notes,
                )
                label_file = None
            elif split in given:
                raise InputError(
                    f"{folder} has no class folders; give its labels as data.labels_path"
                )
            else:
                layout.listing.leave(
                    folder, "of a test folder that has no class folders, so no labels"
                )
        return splits, roots

    def top_folder(self, path: Path) -> Path:
        return path

    def check_folders(self, folders: dict[str, Path], path: Path, layout: Layout) -> None:
        if len({folder.resolve() for folder in folders.values()}) < len(folders):
            raise InputError("data.train_folder, val_folder and test_folder must differ")

    def _given_folders(self, path: Path) -> dict[str, Path]:
        given = {"train": self.train_folder, "val": self.val_folder, "test": self.test_folder}
        found = {}
        for split, name in given.items():
            if name is not None:
                named = Path(str(name)).expanduser()
                found[split] = existing_path(path / named, f"data.{split}_folder, from data.path")
        return found


@dataclass(frozen=True)
class ImageNet(Folder):
    """ImageNet or Tiny-ImageNet as unpacked from their archives, or in Kaggle's layout."""

    def top_folder(self, path: Path) -> Path:
        kaggle = path / "ILSVRC" / "Data" / "CLS-LOC"
        return kaggle if kaggle.is_dir() else path

    def check_folders(self, folders: dict[str, Path], path: Path, layout: Layout) -> None:
        super().check_folders(folders, path, layout)
        if self.test_folder is None and "test" in folders:
            layout.listing.leave(
                folders.pop("test"), "of the test folder, whose labels were never published"
            )
        if not folders.keys() & {"val", "test"}:
            raise InputError(
                f"{path} must hold ImageNet's train and val folders"
                f"{layout.listing.pictures_in(path)}; "
                "data.train_folder and data.val_folder name others"
            )


def _unlabelled(images: Images) -> Samples:
    return Samples(images, np.full(len(images), ""))


def _is_mark(name: str) -> bool:
    return means_unlabelled(name) or (name in MISSING and name != "-1")


def _loosely(name: str) -> str:
    name = as_whole_number(name)
    return str(int(name)) if name.isdecimal() else plain(name) or name

"""Which folders are splits and which are classes, from their names and from what they hold."""

import re
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np

from ksse.data.images import ImageFiles
from ksse.data.sources.base import Samples, class_name
from ksse.data.sources.listing import Listing
from ksse.data.sources.spellings import (
    LABELLED_NAMES,
    SPLIT_NAMES,
    means_unlabelled,
    plain,
    split_in,
    split_named,
    split_within,
)
from ksse.errors import InputError

_MOST_SPLITS = 12  # among more siblings than this, a name such as test_tube is a class's


class Layout:
    """Reads folders through one `Listing`. The folders in `excluded` have a role already."""

    def __init__(
        self,
        listing: Listing,
        notes: list[str],
        excluded: list[Path],
        class_depth: int | str | None = None,
        skip_corrupt: bool = False,
    ) -> None:
        self.listing, self.notes = listing, notes
        self.excluded = {path.resolve() for path in excluded}
        self.class_depth, self.skip_corrupt = class_depth, skip_corrupt

    def subfolders(self, folder: Path) -> list[Path]:
        found = self.listing.image_folders(folder)
        return [f for f in found if f.resolve() not in self.excluded] if self.excluded else found

    def unwrapped(self, folder: Path) -> Path:
        """Unpacking often leaves a folder alone inside another, as in seg_train/seg_train."""
        while len(inner := self.subfolders(folder)) == 1 and self.subfolders(inner[0]):
            folder = inner[0]
        return folder

    def splits(self, root: Path, given: dict[str, Path]) -> tuple[Path, dict[str, Path]]:
        """The folder that holds the splits, and each split's. Without splits, all is train."""
        if given.get("train") == root:
            return root, given
        outer = root
        while not (named := self._named_splits(root, given)):
            if len(inner := self.subfolders(root)) != 1 or self.unwrapped(root) == root:
                break
            root = inner[0]
        found = named | given
        others = [folder for folder in self.subfolders(root) if folder not in found.values()]
        if "train" not in found:
            self._refuse_unnamed_splits(root, named, others)
            if root != outer:
                self.notes.append(f"The classes were taken from {root}.")
            return root, {"train": root} | given
        if not given and not found.keys() & {"val", "test"}:
            for folder in others:
                if self._same_classes(found["train"], folder):
                    raise InputError(
                        f"{folder} holds the same classes as {found['train']}; name it as "
                        "data.test_folder or data.val_folder, or set data.train_folder alone"
                    )
        for folder in others:
            self.listing.leave(folder, "in no split (data.val_folder, data.test_folder)")
        return root, found

    def classes(self, root: Path) -> dict[str, list[Path]]:
        """Each class's folders under `root`, by its name."""
        depth, found = self.class_depth or 1, defaultdict(list)
        if self.class_depth is None and self._filed_by_letter(root):
            depth = "all"
            self.notes.append(
                f"The folders in {root} are initial letters, so the classes are the folders below "
                "them (data.class_depth=1 takes the letters)."
            )
        elif self.class_depth is None and (nested := self._holding_classes(self.subfolders(root))):
            self.notes.append(
                f"{len(nested):,} class folder(s), such as {nested[0]}, hold only subfolders, "
                "whose images were pooled (data.class_depth=2 makes those the classes)."
            )
        for folder in self._class_folders(root, depth):
            parts = folder.relative_to(root).parts
            lettered = len(parts) > 1 and len(parts[0]) == 1 and parts[1].startswith(parts[0])
            found[class_name("/".join(parts[lettered:]))].append(folder)
        return found

    def samples(
        self, root: Path, classes: dict[str, list[Path]], title: str = "classes"
    ) -> Samples:
        if not classes:
            flat = self.listing.entries(root).images
            hint = "; for a flat folder, list paths and labels and use data=csv" if flat else ""
            instead = hint or self.listing.pictures_in(root)
            raise InputError(f"{root} has no class folders with images in them{instead}")
        for folder in self._unreadable_classes(root):
            if not self.skip_corrupt:
                raise InputError(
                    f"the class folder {folder} has no image{self.listing.pictures_in(folder)}; "
                    "to go on without it, set data.skip_corrupt=true"
                )
        # A class folder that holds other classes keeps only the images that lie directly in it.
        parents = {above for folders in classes.values() for f in folders for above in f.parents}
        members = [
            [
                path
                for folder in folders
                for path in self.listing.take(folder, folder not in parents)
            ]
            for folders in classes.values()
        ]
        labels = np.repeat(list(classes), list(map(len, members)))
        paths = [path for images in members for path in images]
        return Samples(ImageFiles(paths, f"{title} of {root}"), labels)

    def splits_inside_classes(self, root: Path) -> dict[str, Samples]:
        """cat/train, cat/test, dog/train and so on; empty if `root` is laid out otherwise."""
        found: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for folder in self.subfolders(root):
            for inner in self.subfolders(folder):
                if not (split := split_named(inner.name)):
                    return {}
                found[split][class_name(folder.name)].append(inner)
        if len(found) < 2 or len(found.get("train", ())) < 2:
            return {}
        self.notes.append(f"The splits were taken from inside each class folder of {root}.")
        return {split: self.samples(root, classes, split) for split, classes in found.items()}

    def _class_folders(self, root: Path, depth: int | str) -> list[Path]:
        found = []
        for folder in self.subfolders(root):
            if depth == 1 or self.listing.entries(folder).images:
                found.append(folder)
            if depth != 1:
                found += self._class_folders(folder, depth if isinstance(depth, str) else depth - 1)
        return found

    def _unreadable_classes(self, root: Path) -> list[Path]:
        """Folders of pictures that would otherwise vanish whole."""
        return [
            folder
            for folder in self.listing.entries(root).folders
            if not self.listing.holds_images(folder) and self.listing.pictures_in(folder)
        ]

    def _filed_by_letter(self, root: Path) -> bool:
        """As Places365 and SUN397 are: a/abbey, a/airfield, b/bakery/shop."""
        folders = self.subfolders(root)
        letters = [folder for folder in folders if re.fullmatch("[a-z]", folder.name.lower())]
        return len(letters) > len(folders) / 2 and all(
            not self.listing.entries(letter).images
            and all(
                re.match(f"{letter.name}[a-z_]*[a-z]{{2}}", inner.name, re.IGNORECASE)
                for inner in self.subfolders(letter)
            )
            for letter in letters
        )

    def _class_names(self, folder: Path) -> set[str]:
        return {plain(class_name(f.name)) for f in self.subfolders(self.unwrapped(folder))}

    def _holding_classes(self, folders: list[Path]) -> list[Path]:
        """Those with several subfolders and no image of their own, as a split has."""
        bare = [folder for folder in folders if not self.listing.entries(folder).images]
        return [folder for folder in bare if len(self._class_names(folder)) > 1]

    def _holds_splits(self, folder: Path) -> bool:
        inner = self.subfolders(self.unwrapped(folder))
        trains = (f for f in inner if split_in(f.name) == "train")
        return any(self._same_classes(train, f) for train in trains for f in inner if f != train)

    def _same_classes(self, one: Path, other: Path) -> bool:
        first, second = self._class_names(one), self._class_names(other)
        return len(first & second) >= max(2, min(len(first), len(second)) / 2)

    def _named_splits(self, root: Path, given: dict[str, Path]) -> dict[str, Path]:
        """Usual names come first. Others, such as seg_train or eval, fill the roles still free."""
        folders = [folder for folder in self.subfolders(root) if folder not in given.values()]
        for folder in self._unreadable_classes(root):
            if (
                _usual_split(folder.name)
                and _usual_split(folder.name) not in given
                and not self.skip_corrupt
            ):
                raise InputError(f"{folder} holds no images{self.listing.pictures_in(folder)}")
        found: dict[str, Path] = {}
        for tier in (_usual_split, _other_split, split_in):
            named = defaultdict(list)
            for folder in folders:
                if (split := tier(folder.name)) and folder not in found.values():
                    named[split].append(folder)
            train = (given | found).get("train") or next(iter(named.get("train", [])), None)
            for split, candidates in named.items():
                sure = tier is _usual_split
                rivals = [f for f in candidates if sure or self._is_split(f, split, train, folders)]
                if split in found or split in given or not rivals:
                    continue
                if len(rivals) > 1:
                    key = "unlabelled_path" if split == "unlabelled" else f"{split}_folder"
                    raise InputError(
                        f"both {rivals[0]} and {rivals[1]} could be the {split} split; "
                        f"choose with data.{key}"
                    )
                found[split] = rivals[0]
        if "train" in given:
            return found
        if "train" not in found:  # A class may be called "test", but then it holds images.
            return {split: f for split, f in found.items() if not self.listing.entries(f).images}
        return {} if self._is_a_class(found["train"], folders) else found

    def _is_split(self, folder: Path, split: str, train: Path | None, siblings: list[Path]) -> bool:
        """seg_train and seg_test hold the same classes, as bullet_train and test_tube do not."""
        if train is None or len(self._class_names(train)) < 2:
            return False
        if split == "unlabelled":
            return True
        if split == "train":
            others = [f for f in siblings if f != folder]
            return any(self._go_together(folder, other) for other in others)
        return self._go_together(train, folder)

    def _go_together(self, train: Path, other: Path) -> bool:
        """A flat or numbered split shares no class folder, but is named in train's pattern."""
        one, two = split_within(train.name), split_within(other.name)
        alike = one and two and one.rest == two.rest
        return bool(alike) or means_unlabelled(other.name) or self._same_classes(train, other)

    def _is_a_class(self, train: Path, siblings: list[Path]) -> bool:
        """As in bus/, car/, train/: it stands among other folders, and holds images itself."""
        others = [folder for folder in siblings if folder != train]
        if not others or any(_usual_split(folder.name) for folder in others):
            return False
        return len(self._class_names(train)) < 2

    def _refuse_unnamed_splits(
        self, root: Path, named: dict[str, Path], others: list[Path]
    ) -> None:
        if held := [split for split, f in named.items() if len(self._class_names(f)) > 1]:
            raise InputError(
                f"{root} has {' and '.join(held)}, but no train folder; "
                "name it as data.train_folder"
            )
        if self.class_depth is not None:
            return
        as_classes = "or set data.class_depth=1 for classes"
        for folder in filter(self._holds_splits, others):
            raise InputError(
                f"{folder} holds splits, so it is no class of {root}; give it as data.path, "
                + as_classes
            )
        if doubt := self._split_like(others):
            raise InputError(
                f"{doubt}, so they could be splits or classes; name splits as data.train_folder "
                f"and data.test_folder, use data=csv if a table has the labels, {as_classes}"
            )

    def _split_like(self, folders: list[Path]) -> str | None:
        """Why two of these sibling folders may be splits."""

        def alike(one: Path, other: Path) -> bool:
            shared = self._class_names(one) & self._class_names(other)
            return self._same_classes(one, other) and not all(map(split_named, shared))

        if len(folders) > _MOST_SPLITS:  # as with a folder for each patient, holding 0 and 1
            every = all(alike(folders[0], other) for other in folders[1:])
            return f"all folders in {folders[0].parent} hold the same names" if every else None
        for one, other in combinations(folders, 2):
            if alike(one, other):
                return f"{one} and {other} hold folders of the same names"
            first, second = split_within(one.name), split_within(other.name)
            if first and second and first.rest == second.rest and first.split != second.split:
                return f"{one} and {other} are named as splits are"
            if (first or second) and (nested := self._holding_classes([one, other])):
                return f"{one} or {other} is named as a split is, and {nested[0]} holds folders"
        return None


def _usual_split(name: str) -> str | None:
    return SPLIT_NAMES.get(name.lower())


def _other_split(name: str) -> str | None:
    return "train" if plain(name) in LABELLED_NAMES else split_named(name)

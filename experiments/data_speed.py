"""Every way into ksse's data layer, each beside the least that any program would have to do.

The backbone is tiny but has B4's 1,792 channels, so the times are those of everything around it.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

import ksse.features.writing  # noqa: F401 (so that no timing includes an import)
from experiments.workloads import hardware, timed
from ksse.data import Backbone, Compute, FeatureFile, Folder, Table
from ksse.data.survey import SETTLING_NANOSECONDS, Survey
from ksse.features.load import load_features

CLASSES = 100
TINY = Backbone("test_convnext", pretrained=False, size=32, model_kwargs={"head_hidden_size": 1792})


def png(number: int) -> bytes:
    file, pixels = io.BytesIO(), np.random.default_rng(number).integers(256, size=(8, 8, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=0)
    return file.getvalue()


def write_folder(root: Path, count: int) -> None:
    names = [f"{number % CLASSES}/{number}.png" for number in range(count)]
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(number))
    rows = (f"{name},{name.partition('/')[0]}\n" for name in names)
    (root / "labels.csv").write_text("path,label\n" + "".join(rows))
    time.sleep(SETTLING_NANOSECONDS / 1e9)


def measure(root: Path, scratch: Path) -> None:
    def row(task: str, work: Callable[[], object], peer: str, least: Callable[[], object]) -> None:
        ours, theirs = timed(work)[0], timed(least)[0]
        print(f"| {task} | {ours:.2f} s | {peer} | {theirs:.2f} s |", flush=True)

    def load(source: Folder | FeatureFile) -> object:
        return load_features(source, TINY, cache_dir=scratch, compute=Compute(batch_size=256))

    def survey() -> None:
        Survey(images, scratch, skip_corrupt=False).read_all()

    def read_all() -> object:
        return [Path(path).read_bytes() for path in images.paths]

    def decode_all() -> object:
        return [np.asarray(Image.open(path).convert("RGB")) for path in images.paths]

    def read_npz() -> object:
        return dict(np.load(npz))

    folder, npz = Folder(root), scratch / "features.npz"
    images = folder.read(scratch).train.items
    features = np.random.default_rng(0).standard_normal((len(images), 1792), np.float32)
    np.savez(npz, features=features, labels=np.arange(len(images)) % CLASSES)
    del features
    print(f"\n| {len(images):,} files | ksse | beside | |\n|---|---|---|---|")
    listing = ("torchvision's ImageFolder", lambda: ImageFolder(root))
    row("list class folders", lambda: folder.read(scratch), *listing)
    row("read a CSV, find its files", lambda: Table(root / "labels.csv").read(scratch), *listing)
    row("check and hash new files", survey, "read them", read_all)
    row("check known files", survey, "read them", read_all)
    row("first load, with extraction", lambda: load(folder), "decode them", decode_all)
    row("cached load, with splits", lambda: load(folder), "numpy.load", read_npz)
    (added := root / "0" / "added.png").write_bytes(png(len(images)))
    row("load after adding an image", lambda: load(folder), "numpy.load", read_npz)
    added.unlink()
    row("load an .npz, with splits", lambda: load(FeatureFile(npz)), "numpy.load", read_npz)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the images for next time")
    arguments = parser.parse_args()
    print(hardware())
    for count in arguments.files:
        with tempfile.TemporaryDirectory() as scratch:
            root = (arguments.keep or Path(scratch)) / f"images-{count}"
            if not (root / "labels.csv").exists():
                write_folder(root, count)
            measure(root, Path(scratch))


if __name__ == "__main__":
    main()

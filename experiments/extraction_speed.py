"""Extraction against a plain float32 timm loop, on three kinds of image file.

ksse's time is a whole first call but for imports: building and fusing the network, hashing the
files, and writing the cache. The loop has timm's own transform, its best batch size, and a warm
network.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from timm.data import create_transform, resolve_model_data_config

import ksse.features.writing  # noqa: F401 (so that no timing includes an import)
from experiments.workloads import hardware, timed
from ksse.data import Backbone, Compute
from ksse.data.batches import ImageBatches
from ksse.data.images import ImageFiles
from ksse.data.network import create_network, resolve
from ksse.features.extract import extract

KINDS = {
    "32 px PNG": ((32, 32), ".png"),
    "500 x 375 JPEG": ((500, 375), ".jpg"),
    "12-megapixel JPEG": ((4000, 3000), ".jpg"),
}
DISTINCT = 16


def write_images(folder: Path, size: tuple[int, int], suffix: str, count: int) -> list[str]:
    """Crops of scikit-learn's two photos. A number after its end makes a file new to the cache."""
    photos, paths = load_sample_images().images, []
    for i in range(count):
        path = folder / f"{i}{suffix}"
        if i < DISTINCT:
            Image.fromarray(photos[i % 2][8 * i :, 16 * i :]).resize(size).save(path, quality=90)
        else:
            path.write_bytes(Path(paths[i % DISTINCT]).read_bytes() + b"%d" % i)
        paths.append(str(path))
    return paths


@torch.inference_mode()
def plain_loop(network: torch.nn.Module, paths: list[str], batch: int) -> torch.Tensor:
    prepare = create_transform(**resolve_model_data_config(network))
    device, features = next(network.parameters()).device, []
    for start in range(0, len(paths), batch):
        images = [prepare(Image.open(path).convert("RGB")) for path in paths[start : start + batch]]
        features.append(network(torch.stack(images).to(device)).cpu())
    return torch.cat(features)


def host_milliseconds(backbone: Backbone, paths: list[str]) -> float:
    """To read, hash, decode and resize one image on one thread, as a loader's worker does."""
    batches = ImageBatches(ImageFiles(paths, "benchmark"), np.arange(len(paths)), backbone, 16)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = timed(lambda: [batches[i] for i in range(len(batches))], repeats=3)[0]
    torch.set_num_threads(threads)
    return 1000 * seconds / len(paths)


def ksse_features(backbone: Backbone, paths: list[str]) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as cache:
        found = extract([ImageFiles(paths, "benchmark")], backbone, Path(cache), Compute())
        return found.features(np.arange(len(paths)))


def compare(
    kind: str, paths: list[str], network: torch.nn.Module, backbone: Backbone, precisions: list[str]
) -> None:
    few = paths[: 256 if Compute().on_gpu else DISTINCT]
    plain_loop(network, few[:2], 1)
    loops = {
        batch: timed(lambda batch=batch: plain_loop(network, few, batch))
        for batch in (1, 4, len(few))
    }
    rates = {batch: round(len(few) / seconds, 1) for batch, (seconds, _) in loops.items()}
    print(f"{kind}: plain loop, images a second by batch size: {rates}")
    print(f"  the host's work: {host_milliseconds(backbone, few):.2f} ms an image")
    for precision in precisions:
        asked = replace(backbone, precision=precision)
        seconds, features = timed(lambda asked=asked: ksse_features(asked, paths))
        cosine = torch.cosine_similarity(features[: len(few)], loops[1][1]).min()
        rate = len(paths) / seconds
        print(
            f"  ksse in {precision}: {rate:.1f} a second, {rate / max(rates.values()):.1f}x, "
            f"least cosine to the loop's features {cosine:.5f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=Backbone.name)
    parser.add_argument("--weights", help="a local file, in place of the download")
    parser.add_argument("--images", type=int, default=300, help="of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    compute, asked = Compute(), Backbone(arguments.backbone, arguments.weights)
    network = create_network(asked).eval()
    backbone = resolve(asked, network)
    network.to("cuda" if compute.on_gpu else "cpu")
    print(hardware(), f"{backbone.name} at {backbone.size} px")
    for number, kind in enumerate(arguments.kinds):
        size, suffix = KINDS[kind]
        precisions = {compute.fastest_precision(), *(["float32"] if number == 0 else [])}
        with tempfile.TemporaryDirectory() as folder:
            paths = write_images(Path(folder), size, suffix, arguments.images)
            compare(kind, paths, network, backbone, sorted(precisions))


if __name__ == "__main__":
    main()

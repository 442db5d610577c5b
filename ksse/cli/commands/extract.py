"""`ksse extract`: fill the feature cache ahead of a sweep, and export features if asked."""

from pathlib import Path

from ksse.cli.compose import build_compute, compose
from ksse.errors import InputError


def main(argv: list[str]) -> int:
    config = compose("extract", argv)
    output = config.get("output_path") and Path(config["output_path"])
    if output and output.suffix != ".npz":
        raise InputError(f"output_path must end in .npz, not {output.name}")
    if output and output.exists():
        raise InputError(f"{output} exists; remove it, or choose another output_path")

    from ksse.cli.inputs import build_backbone, build_source
    from ksse.data.cache import resolve_cache_dir
    from ksse.features.dataset import read_dataset

    cache = resolve_cache_dir(config["cache_dir"])
    compute, backbone = build_compute(config), build_backbone(config["backbone"])
    dataset = read_dataset(build_source(config["data"]).read(cache), backbone, cache, compute)
    if output:  # cut now, by the images: features would give each backbone another test split
        dataset = dataset.with_test_split()
    for note in dataset.notes + dataset.overlaps(dataset.rows):
        print(f"Note: {note}")
    counts = ", ".join(f"{len(rows):,} {part}" for part, rows in dataset.rows.items())
    if dataset.backbone is not None:
        print(f"Features of {counts} images are cached in {cache}")
    if output:
        dataset.export(output)
        print(f"Wrote {counts} rows to {output}")
    return 0

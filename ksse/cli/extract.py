"""`ksse extract`: fill the feature cache ahead of a sweep, and export features if asked."""

from pathlib import Path

from ksse.cli.compose import build, compose
from ksse.errors import InputError


def main(argv: list[str]) -> int:
    config = compose("extract", argv)
    output = config.get("output_path") and Path(config["output_path"])
    if output and output.suffix != ".npz":
        raise InputError(f"output_path must end in .npz, not {output.name}")
    if output and output.exists():
        raise InputError(f"{output} exists; remove it, or choose another output_path")

    from ksse.data import Compute
    from ksse.data.cache import resolve_cache_dir
    from ksse.data.pool import pool_rows

    cache = resolve_cache_dir(config["cache_dir"])
    compute, backbone = Compute(**config["extraction"]), build(config["backbone"])
    pool = pool_rows(build(config["data"]).read(cache), backbone, cache, compute)
    if output:  # cut now, by the images: features would give each backbone another test split
        pool = pool.with_test_split()
    for note in pool.notes + pool.overlaps(pool.rows):
        print(f"Note: {note}")
    counts = ", ".join(f"{len(rows):,} {part}" for part, rows in pool.rows.items())
    if pool.backbone is not None:
        print(f"Features of {counts} images are cached in {cache}")
    if output:
        pool.export(output)
        print(f"Wrote {counts} rows to {output}")
    return 0

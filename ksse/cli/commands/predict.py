"""`ksse predict`: classify images with a saved model, into a CSV file."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.top < 1:
        raise InputError(f"--top must be at least 1, not {arguments.top}")
    if arguments.output and arguments.output.is_dir():
        raise InputError(f"--output must be a file, but {arguments.output} is a folder")

    import numpy as np

    from ksse.runs.model import load_model
    from ksse.spreadsheet import csv_text, write_csv

    model = load_model(arguments.model)
    if not model.methods:
        raise InputError(f"{arguments.model} holds no head: its run saved none of its methods")
    method = arguments.method or model.methods[0]
    if method not in model.methods:  # Now, since a mistyped method should cost no extraction.
        raise InputError(f"--method must be one of {', '.join(model.methods)}, not {method!r}")
    names, features = _queries(arguments, model.backbone)
    probabilities = model.predict_proba(features, method)

    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, : arguments.top]
    ranks = ["", *(f"_{rank}" for rank in range(2, ranked.shape[1] + 1))]
    rows = [["path", *(f"{cell}{rank}" for rank in ranks for cell in ("class", "probability"))]]
    for name, row, best in zip(names, probabilities, ranked, strict=True):
        rows.append([name, *(cell for c in best for cell in (model.classes[c], f"{row[c]:.6g}"))])
    if arguments.output:
        write_csv(arguments.output, rows)
        logger.info("Wrote %d predictions to %s", len(names), arguments.output)
    else:
        sys.stdout.buffer.write(csv_text(rows).encode())  # UTF-8 in any locale, as in a file
        sys.stdout.flush()
    return 0


def _queries(arguments: argparse.Namespace, backbone: dict[str, Any] | None) -> tuple[Any, Any]:
    from ksse.data import Compute
    from ksse.data.backbone import carried_backbone
    from ksse.data.cache import resolve_cache_dir
    from ksse.data.sources.feature_files import FEATURE_SUFFIXES
    from ksse.features import queries

    if arguments.images.suffix.lower() in FEATURE_SUFFIXES and not arguments.images.is_dir():
        return queries.from_features(arguments.images)
    if backbone is None:
        raise InputError(
            f"{arguments.model} was trained on ready features, so it has no backbone for images; "
            "give features as an .npy, .npz, .pt or .safetensors file"
        )
    cache = resolve_cache_dir(arguments.cache_dir)
    return queries.from_images(
        arguments.images,
        carried_backbone(backbone, cache, arguments.weights),
        cache,
        Compute(arguments.accelerator, batch_size=arguments.batch_size),
        arguments.skip_corrupt,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ksse predict", description=SUBCOMMANDS["predict"])
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a run's directory, or its model.pt")
    add("images", type=Path, metavar="IMAGES", help="a folder, one image, or a feature file")
    add("-o", "--output", type=Path, metavar="CSV", help="by default, standard output")
    add("--top", type=int, default=1, metavar="K", help="list the K likeliest classes")
    add("--method", help="a head in the model, such as ksse_inductive; by default ksse")
    add("--skip-corrupt", action="store_true", help="leave unreadable images out, and count them")
    add("--weights", metavar="FILE", help="the backbone's weights, where they cannot be downloaded")
    add("--cache-dir", metavar="DIR", help="where features are cached")
    add("--accelerator", choices=["auto", "cpu", "cuda"], default="auto", help="for the backbone")
    add("--batch-size", type=int, metavar="N", help="images the backbone takes at once")
    return parser

"""`ksse embed`: write the KSSE embedding of images under a saved model."""

import logging
from pathlib import Path

from ksse.cli.saved_model import answer, model_parser, open_model
from ksse.errors import InputError

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = model_parser("embed")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE.npz",
        required=True,
        help="gets `embedding` and `paths`",
    )
    arguments = parser.parse_args(argv)
    if arguments.output.suffix != ".npz":
        raise InputError(f"--output must end in .npz, not {arguments.output.name}")
    model = open_model(arguments)

    import numpy as np

    from ksse.storage import atomic_path

    names, embedding = answer(model, model.transformer(arguments.method), "transform", arguments)
    with atomic_path(arguments.output) as scratch:
        np.savez(scratch, embedding=np.asarray(embedding), paths=np.array(names))
    logger.info("Wrote an embedding of %d x %d to %s", *embedding.shape, arguments.output)
    return 0

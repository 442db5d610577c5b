"""`ksse predict`: classify images with a saved model, into a CSV file."""

import logging
import sys
from pathlib import Path

from ksse.cli.saved_model import answer, model_parser, open_model
from ksse.errors import InputError

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = model_parser("predict")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="CSV", help="by default, standard output"
    )
    parser.add_argument(
        "--top", type=int, default=1, metavar="K", help="list the K most probable classes"
    )
    arguments = parser.parse_args(argv)
    if arguments.top < 1:
        raise InputError(f"--top must be at least 1, not {arguments.top}")
    model = open_model(arguments)

    import numpy as np

    from ksse.spreadsheet import csv_text, write_csv

    estimator = model.estimator(arguments.method)  # first: a mistyped one should cost no extraction
    names, known = answer(model, estimator, "predict_proba", arguments)
    probabilities = model.over_all_classes(estimator, known)

    if arguments.top == 1:
        ranked = probabilities.argmax(1)[:, None]
    else:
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

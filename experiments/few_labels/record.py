"""Results kept in a JSON file, so that a study resumes and the peers are computed once."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats


class Record:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = json.loads(path.read_text()) if path.exists() else {}

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = compute()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._values, indent=1))
        return self._values[key]


def study_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="+", type=Path, help=".npz files from `ksse extract`")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--record", type=Path, default=Path("outputs/few_labels.json"))
    return parser


def paired(first: Sequence[float], second: Sequence[float]) -> str:
    """The mean difference, with its 95% interval."""
    differences = np.subtract(first, second)
    radius = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.1f} ± {radius:.1f}"


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for cells in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(cells), "|", flush=True)

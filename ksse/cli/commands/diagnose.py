"""`ksse diagnose`: cycles, frustration, trapping sets and Bethe quantities, with plots."""

import argparse
from pathlib import Path

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError
from ksse.storage import atomic_path

# Each setting's default, least value, greatest value and meaning.
_SETTINGS = {
    "channels": (4, 1, 10_000, "random channels to examine"),
    "longest_cycle": (5, 3, 12, "the longest cycles of the interaction graph to count"),
    "starts": (16, 12, 10_000, "random descents behind D2"),
    "seed": (0, 0, 2**32, "for every random choice"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("ksse diagnose", description=SUBCOMMANDS["diagnose"])
    parser.add_argument("path", type=Path, help="a run directory, its model.pt, or a QC text file")
    parser.add_argument("--out", type=Path, help="default: RUN/diagnosis, or ./diagnosis-NAME")
    for name, (default, _, _, meaning) in _SETTINGS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default {default})")
    settings = vars(parser.parse_args(argv))
    path, out = settings.pop("path"), settings.pop("out")
    for name, (_, least, most, _) in _SETTINGS.items():
        if not least <= settings[name] <= most:
            raise InputError(f"--{name.replace('_', '-')} must be from {least} to {most:,}")

    from ksse.diagnose.diagnosis import DIAGNOSIS, diagnose, load_subject
    from ksse.diagnose.figure import diagnosis_figure
    from ksse.diagnose.text import diagnosis_text

    graph, features, affinity, origin = load_subject(path, settings["channels"], settings["seed"])
    out = out or (path / "diagnosis" if path.is_dir() else Path(f"diagnosis-{path.stem}"))
    out.mkdir(parents=True, exist_ok=True)  # fail before the work, not after it
    found = diagnose(graph, features, affinity, **settings) | {"features": origin}
    DIAGNOSIS.save(out / "diagnosis.json", {"settings": settings, **found})
    figure = diagnosis_figure(found)
    for name in ("diagnosis.png", "diagnosis.pdf"):
        with atomic_path(out / name) as scratch:
            figure.savefig(scratch, dpi=120)
    print(f"{diagnosis_text(found)}\n\nSaved in {out}")
    return 0

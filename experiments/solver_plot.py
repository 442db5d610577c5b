"""Draw the JSON of `solver_speed headline` under the paper's protocol and the default one.

python -m experiments.solver_plot paper.json default.json docs/images/solver-speed.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

OURS, PEER = "#1b6ca8", "#a9b2ba"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("paper", "default", "picture"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    figure.suptitle("1,792 channels, N = 45,000, column weight 48")
    for axes, protocol in zip(figure.subplots(1, 2), ("paper", "default"), strict=True):
        study = json.loads(getattr(arguments, protocol).read_text())
        seconds = [float(row["seconds"]) for row in study["rows"]]
        names = [row["solver"].replace("`", "") for row in study["rows"]]
        bars = axes.barh(names, seconds, color=[OURS] + [PEER] * (len(names) - 1), log=True)
        axes.bar_label(bars, [f"{time:,.{int(time < 100)}f} s" for time in seconds], padding=3)
        axes.set(xlim=(1, 8 * max(seconds)), title=f"{protocol} protocol")
        axes.set_xlabel(f"seconds on {study['hardware']['threads']} CPU core(s)")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()

"""Draw the JSON of `solver_speed headline` and `solver_speed shapes`.

python -m experiments.solver_plot headline.json shapes.json docs/images/solver-speed.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

OURS, PEER = "#1b6ca8", "#a9b2ba"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("headline", "shapes", "picture"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    headline, shapes = (
        json.loads(path.read_text()) for path in (arguments.headline, arguments.shapes)
    )
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)

    rows = headline["rows"]
    seconds = [float(row["seconds"]) for row in rows]
    names = [row["solver"].replace("`", "") for row in rows]
    bars = left.barh(names, seconds, color=[OURS] + [PEER] * (len(rows) - 1), log=True)
    left.bar_label(bars, [f"{time:,.{int(time < 10)}f} s" for time in seconds], padding=3)
    left.set(xlim=(1, 5 * max(seconds)), title="1,792 channels, N = 45,000, column weight 48")
    left.set_xlabel(f"seconds, with {headline['hardware']['threads']} CPU thread(s)")

    rows = shapes["rows"]
    names = [f"N = {row['N']}, {row['graph'].replace('`', '')}" for row in rows]
    bars = right.barh(names, [float(row["ratio"].rstrip("x")) for row in rows], color=OURS)
    right.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    right.tick_params(axis="y", labelsize=8)
    right.margins(x=0.12, y=0.01)
    right.set(title="Other shapes", xlabel="times faster than tuned SciPy (CSR)")

    for axes in (left, right):
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()

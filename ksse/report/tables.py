"""The grid as text: a table for people, as LaTeX too, and one for programs."""

import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import product
from typing import Any

from ksse.report.grid import DIFFERENCE, SPLIT_NAMES, Estimate, Grid

INTERVALS = (
    "Brackets are 95% intervals: Student's t over seeds, which share one test set, or over the "
    "samples where there is one seed. Differences are paired, on the same samples."
)
_METRICS = ("top1", "top5", DIFFERENCE)
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # the rest hold numbers, which may have an interval in brackets
    has_winner: bool = False  # in the first row


def interval_text(estimate: Estimate | None, signed: bool = False) -> str:
    if estimate is None:
        return ""
    sign = "+" if signed else ""
    return f"{estimate.mean:{sign}.2f} [{estimate.low:{sign}.1f}, {estimate.high:{sign}.1f}]"


def printable(text: str) -> str:
    """File names can hold control characters and undecodable bytes, which no document can."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def main_table(grid: Grid) -> Table:
    return ranking_table(grid) if grid.axes else methods_table(grid)


def ranking_table(grid: Grid) -> Table:
    """The ranking method in every configuration, with test beside it where test was scored."""
    columns = [
        (split, metric, title)
        for split, name in SPLIT_NAMES.items()
        for metric, title in (("top1", name), (DIFFERENCE, "vs probe"))
        if any(cell.estimate(grid.method, split, metric) for cell in grid.cells)
    ]
    rows = [
        [
            str(rank or "n/a"),
            *cell.choices.values(),
            str(len(cell.jobs)),
            *(
                interval_text(cell.estimate(grid.method, split, metric), metric == DIFFERENCE)
                for split, metric, _ in columns
            ),
        ]
        for rank, cell in grid.rows
    ]
    header = ["rank", *grid.axes, "seeds", *(title for *_, title in columns)]
    caption = f"Top-1 of {grid.method} in percent, ranked on validation."
    return Table(caption, header, rows, 1 + len(grid.axes), has_winner=bool(grid.ranked))


def methods_table(grid: Grid) -> Table:
    """Every method in the best configuration."""
    header = ["split", "method", "top-1", "top-5", "vs probe"]
    if (cell := grid.best) is None:
        return Table("No job has finished.", header, [], 2)
    rows = [
        [SPLIT_NAMES[split], method]
        + [interval_text(cell.estimate(method, split, m), m == DIFFERENCE) for m in _METRICS]
        for split in grid.splits([cell])
        for method in grid.methods
        if cell.scores(method, split)
    ]
    return Table(f"Accuracy in percent{f' at {cell.label}' if grid.axes else ''}.", header, rows, 2)


def class_table(grid: Grid) -> Table:
    if (cell := grid.best) is None:
        return Table("No job has finished.", ["class"], [], 1)
    split = grid.splits([cell])[-1]
    columns = [cell.per_class(method, split) for method in grid.methods]
    own = cell.per_class(grid.method, split)
    rows = [
        [name, *(f"{column[name]:.1f}" if name in column else "" for column in columns)]
        for name in sorted(own, key=own.__getitem__)
    ]
    caption = f"Top-1 in percent on {SPLIT_NAMES[split]}, from the hardest for {grid.method}."
    return Table(caption, ["class", *grid.methods], rows, 1)


def csv_rows(grid: Grid) -> list[list[Any]]:
    """One row for each configuration, method and split, unrounded."""
    names = [f"{metric}{part}" for metric in _METRICS for part in ("", "_low", "_high")]
    rows: list[list[Any]] = [["rank", *grid.axes, "seeds", "method", "split", *names]]
    for rank, cell in grid.rows:
        for method, split in product(grid.methods, SPLIT_NAMES):
            if cell.scores(method, split):
                estimates = (cell.estimate(method, split, metric) for metric in _METRICS)
                numbers = [n for e in estimates for n in (astuple(e) if e else [None] * 3)]
                rows.append([rank, *cell.choices.values(), len(cell.jobs), method, split, *numbers])
    return rows


def latex(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    split, rows = table.text_columns, []
    for number, row in enumerate(table.rows):
        cells = [*map(_latex_text, row[:split]), *map(_latex_number, row[split:])]
        bold = table.has_winner and number == 0
        rows.append(line(rf"\textbf{{\boldmath {cell}}}" if bold else cell for cell in cells))
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex_text(f'{table.caption} {INTERVALS}')}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{('l' * split).ljust(len(table.header), 'r')}}}",
            r"\toprule",
            line(map(_latex_heading, table.header)),
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    )


def _latex_heading(title: str) -> str:
    """A key such as graph.column_weight takes two lines."""
    group, dot, key = map(_latex_text, title.rpartition("."))
    return rf"\shortstack[l]{{{group}.\\{{}}{key}}}" if dot else key


def _latex_number(text: str) -> str:
    mean, _, interval = text.partition(" ")
    return (mean and f"${mean}$") + (interval and rf" {{\scriptsize ${interval}$}}")


def _latex_text(text: str) -> str:
    escaped = printable(text).replace("\n", " ").translate(str.maketrans(_LATEX))
    return re.sub("-(?=-)", "-{}", escaped)  # or TeX would join the hyphens into a dash

"""A study's tables: for people, and one for programs."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from itertools import product
from typing import Any

from ksse.report.grid import BALANCED, DIFFERENCES, TOP1, Cell, Grid, scored_splits
from ksse.report.intervals import Estimate
from ksse.report.jobs import METRICS, SPLIT_NAMES
from ksse.report.names import Names
from ksse.report.selection import look_count
from ksse.report.study import Study

INTERVALS = (
    "Brackets are 95% intervals, which count both the seeds and the scored samples. "
    "Differences are paired, on the same samples."
)
_MOST_COLUMNS = 5  # of conditions, side by side
_METHOD_COLUMNS = {
    TOP1: {"top1": "top-1", "top5": "top-5", TOP1.difference: "vs probe"},
    BALANCED: {
        BALANCED.score: "balanced accuracy",
        "macro_f1": "macro F1",
        "top1": "top-1",
        BALANCED.difference: "balanced, vs probe",
    },
}


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int  # the rest hold numbers, which may have an interval in brackets
    best: set[tuple[int, int]] = field(default_factory=set)  # (row, column)


def interval_text(estimate: Estimate | None, signed: bool = False) -> str:
    if estimate is None:
        return ""
    sign = "+" if signed else ""
    return f"{estimate.mean:{sign}.2f} [{estimate.low:{sign}.1f}, {estimate.high:{sign}.1f}]"


def main_tables(study: Study, names: Names) -> list[Table]:
    """Each condition's ranking, or its methods where there is nothing to rank."""
    tables = [
        ranking_table(grid, names) if study.settings else methods_table(study, grid, names)
        for grid in study.grids
    ]
    return [table for table in tables if table.rows]


def condition_tables(study: Study, names: Names) -> list[Table]:
    """Every method in each condition's best configuration. Many conditions take several tables."""
    winners = [(grid, grid.ranked[0]) for grid in study.grids if grid.ranked]
    winners = [(grid, cell) for grid, cell in winners if scored_splits([cell])]
    if not winners:
        return []
    kinds = [f"{grid.measure.name} on {SPLIT_NAMES[_last_split(cell)]}" for grid, cell in winners]
    is_mixed = len(set(kinds)) > 1
    caption = f"{'Scores' if is_mixed else kinds[0].capitalize()} in percent"
    caption += f", over {_span([len(cell.jobs) for _, cell in winners])} seed(s)."
    if study.settings:
        caption += f" Settings were chosen on validation, by {names.method(study.method)}."
    headings = []
    for (grid, cell), kind in zip(winners, kinds, strict=True):
        parts = [names.choices(grid.condition), kind * (is_mixed or not grid.condition)]
        is_repeated = _last_split(cell) == "test" and look_count(grid) > 1
        headings.append(", ".join(filter(None, [*parts, "second look" * is_repeated])))
    columns = [
        [cell.estimate(method, _last_split(cell), grid.measure.score) for method in study.methods]
        for grid, cell in winners
    ]
    tables = []
    for part in _even_parts(len(columns)):
        rows = [
            [names.method(method), *(interval_text(column[row]) for column in columns[part])]
            for row, method in enumerate(study.methods)
        ]
        best = {(row, at) for at, column in enumerate(columns[part], 1) for row in _best(column)}
        tables.append(Table(caption, ["method", *headings[part]], rows, 1, best))
    return tables


def ranking_table(grid: Grid, names: Names) -> Table:
    """The ranking method in every configuration, with test beside it where test was scored."""
    measure, keys = grid.measure, list(grid.cells[0].settings)
    columns = [
        (split, metric, title)
        for split, name in SPLIT_NAMES.items()
        for metric, title in ((measure.score, name), (measure.difference, "vs probe"))
        if any(cell.estimate(grid.method, split, metric) for cell in grid.cells)
    ]
    rows = [
        [
            str(rank or "n/a"),
            *(names.value(key, value) for key, value in cell.settings.items()),
            str(len(cell.jobs)),
            *(_text(cell, grid.method, split, metric) for split, metric, _ in columns),
        ]
        for rank, cell in grid.rows
    ]
    header = ["rank", *map(names.key, keys), "seeds", *(title for *_, title in columns)]
    caption = f"{measure.name.capitalize()} of {names.method(grid.method)} in percent"
    caption += f"{_where(grid.condition, names)}, ranked on validation."
    best = {(0, column) for column in range(len(header))} if grid.ranked else set()
    return Table(caption, header, rows, 1 + len(keys), best)


def methods_table(study: Study, grid: Grid, names: Names) -> Table:
    """Every method in the best configuration."""
    columns = _METHOD_COLUMNS[grid.measure]
    header = ["split", "method", *columns.values()]
    if (cell := grid.best) is None:
        return Table("No job has finished.", header, [], 2)
    rows = [
        [
            SPLIT_NAMES[split],
            names.method(method),
            *(_text(cell, method, split, m) for m in columns),
        ]
        for split in scored_splits([cell])
        for method in study.methods
        if cell.scores(method, split)
    ]
    return Table(f"Accuracy in percent{_where(cell.choices, names)}.", header, rows, 2)


def class_table(study: Study, grid: Grid, names: Names) -> Table:
    if (cell := grid.best) is None or not scored_splits([cell]):
        return Table("No job has finished.", ["class"], [], 1)
    split = _last_split(cell)
    columns = [cell.per_class(method, split) for method in study.methods]
    own = cell.per_class(grid.method, split)
    rows = [
        [name, *(f"{column[name]:.1f}" if name in column else "" for column in columns)]
        for name in sorted(own, key=own.__getitem__)
    ]
    caption = f"Top-1 in percent on {SPLIT_NAMES[split]}, from the hardest class "
    caption += f"for {names.method(grid.method)}."
    return Table(caption, ["class", *map(names.method, study.methods)], rows, 1)


def csv_rows(study: Study) -> list[list[Any]]:
    """One row for each configuration, method and split, unrounded."""
    scores = [f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")]
    rows: list[list[Any]] = [["rank", *study.axes, "seeds", "method", "split", *scores]]
    for rank, cell in (row for grid in study.grids for row in grid.rows):
        for method, split in product(study.methods, SPLIT_NAMES):
            if cell.scores(method, split):
                estimates = (cell.estimate(method, split, metric) for metric in METRICS)
                numbers = [n for e in estimates for n in (astuple(e) if e else [None] * 3)]
                rows.append([rank, *cell.choices.values(), len(cell.jobs), method, split, *numbers])
    return rows


def _text(cell: Cell, method: str, split: str, metric: str) -> str:
    return interval_text(cell.estimate(method, split, metric), metric in DIFFERENCES)


def _where(choices: dict[str, str], names: Names) -> str:
    return f" ({names.choices(choices)})" if choices else ""


def _last_split(cell: Cell) -> str:
    return scored_splits([cell])[-1]


def _span(counts: list[int]) -> str:
    return str(min(counts)) + (f" to {max(counts)}" if max(counts) > min(counts) else "")


def _best(column: list[Estimate | None]) -> list[int]:
    """All that tie as printed."""
    means = {row: round(estimate.mean, 2) for row, estimate in enumerate(column) if estimate}
    return [row for row, mean in means.items() if mean == max(means.values())]


def _even_parts(count: int) -> Iterator[slice]:
    parts = -(-count // _MOST_COLUMNS)
    width = -(-count // parts)
    return (slice(start, start + width) for start in range(0, count, width))

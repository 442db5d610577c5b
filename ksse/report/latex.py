"""Tables as LaTeX. Users' text stays text."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from itertools import groupby

from ksse.report.names import printable
from ksse.report.tables import INTERVALS, Table

_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # or a line break would take them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_HEADING_WIDTH = 20


def latex(tables: list[Table]) -> str:
    """Neighbours with one caption are parts of one table."""
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for caption, parts in groupby(tables, lambda table: table.caption):
        lines += [r"\begin{table}", r"\centering\small"]
        lines.append(rf"\caption{{{_text(f'{caption} {INTERVALS}')}}}")
        lines += [line for table in parts for line in _tabular(table)]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def _tabular(table: Table) -> list[str]:
    split = table.text_columns
    rows = []
    for number, row in enumerate(table.rows):
        cells = [*map(_text, row[:split]), *map(_number, row[split:])]
        rows.append(
            _line(
                rf"\textbf{{\boldmath {cell}}}" if (number, column) in table.best else cell
                for column, cell in enumerate(cells)
            )
        )
    alignment = ("l" * split).ljust(len(table.header), "r")
    return [
        r"\par\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _line(map(_heading, table.header, alignment)),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
    ]


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _heading(title: str, alignment: str) -> str:
    lines = [
        _text(line)
        for phrase in title.split(", ")
        for line in textwrap.wrap(phrase, _HEADING_WIDTH, break_long_words=False)
    ]
    stacked = r"\\ ".join(lines)
    if len(lines) < 2:
        return stacked
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{stacked}\end{{tabular}}"


def _number(text: str) -> str:
    mean, _, interval = text.partition(" ")
    return (mean and f"${mean}$") + (interval and rf" {{\scriptsize ${interval}$}}")


def _text(text: str) -> str:
    # pdfLaTeX has Latin letters with accents, and stops at any other script.
    composed = unicodedata.normalize("NFC", printable(text))
    latin = "".join(c if ord(c) < 0x180 else f"U+{ord(c):04X}" for c in composed)
    escaped = latin.replace("\n", " ").translate(str.maketrans(_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # or TeX would join the hyphens into a dash

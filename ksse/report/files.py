"""Write a report's files: the page, the CSV, the LaTeX table and the PDF figures."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ksse import __version__
from ksse.report import tables
from ksse.report.drawing import STYLE
from ksse.report.figures import PLOTS, Plot
from ksse.report.findings import findings, notes
from ksse.report.grid import Grid, describe
from ksse.spreadsheet import write_csv
from ksse.storage import atomic_path, write_text


def write_report(grid: Grid, directory: Path) -> Path:
    """Returns the page, which needs none of the other files."""
    write_csv(directory / "results.csv", tables.csv_rows(grid))
    write_text(directory / "table.tex", tables.latex(tables.main_table(grid)))
    pictures = [(plot, svg) for plot in PLOTS if (svg := _draw(plot, grid, directory))]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ksse.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    context: dict[str, Any] = {
        "name": grid.sweep.path.resolve().name,
        "version": __version__,
        "findings": findings(grid),
        "notes": notes(grid),
        "intervals": tables.INTERVALS,
        "methods": tables.methods_table(grid),
        "ranking": tables.ranking_table(grid) if grid.axes else None,
        "unranked": len(grid.rows) > len(grid.ranked),
        "classes": tables.class_table(grid),
        "pictures": pictures,
        "unfinished": grid.unfinished,
        "describe": describe,
    }
    page = directory / "report.html"
    write_text(page, tables.printable(environment.get_template("page.html.j2").render(context)))
    return page


def _draw(plot: Plot, grid: Grid, directory: Path) -> str | None:
    """Save the figure as a PDF, and return it as base64 SVG."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The page shows such names in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = plot.draw(grid)
        if figure is None:
            return None
        with atomic_path(directory / f"{plot.name}.pdf") as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine("none")  # laid out once is enough
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode("ascii")

"""Write a report's files: the page, the CSVs, the LaTeX tables and the PDF figures."""

import base64
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ksse import __version__
from ksse.report import tables
from ksse.report.drawing import STYLE
from ksse.report.figures import CONDITION_PLOTS, STUDY_PLOTS, Plot
from ksse.report.findings import condition_notes, findings, notes, overview
from ksse.report.grid import Grid, scored_splits
from ksse.report.jobs import SPLIT_NAMES
from ksse.report.latex import latex
from ksse.report.mistakes import confident_mistakes
from ksse.report.names import ReadableNames, printable
from ksse.report.provenance import what_was_run
from ksse.report.results import job_rows
from ksse.report.study import Study
from ksse.spreadsheet import write_csv
from ksse.storage import atomic_path, write_text

_MOST_DETAILED = 6  # conditions that get figures of their own


@dataclass(frozen=True)
class Picture:
    plot: Plot
    name: str
    svg: str  # in base64


def write_report(study: Study, directory: Path) -> Path:
    """Returns the page, which needs none of the other files."""
    names = ReadableNames(study.axes)
    by_condition = tables.condition_tables(study, names)
    write_csv(directory / "results.csv", tables.csv_rows(study))
    write_csv(directory / "jobs.csv", job_rows(study.jobs))
    write_text(directory / "table.tex", latex(tables.main_tables(study, names)))
    write_text(directory / "methods.tex", latex(by_condition))

    sections = [_section(study, grid, names) for grid in study.grids]
    # Of the label budgets on one data set and backbone, the largest stands for them all.
    families = [[grid for grid in family if grid.best] for family in study.families()]
    for number, family in enumerate([f for f in families if f][:_MOST_DETAILED], 1):
        grid, suffix = family[-1], f"-{number}" * (number > 1)
        sections[study.grids.index(grid)] |= {
            "classes": tables.class_table(study, grid, names),
            "pictures": _draw(CONDITION_PLOTS, directory, suffix, study, grid, names),
        }
    first, *others = (section["facts"] for section in sections)
    shared = {key: text for key, text in first.items() if all(o.get(key) == text for o in others)}
    context = {
        "title": ", ".join(sweep.path.resolve().name for sweep in study.sweeps),
        "version": __version__,
        "overview": overview(study),
        "notes": notes(study),
        "shared_facts": shared,
        "intervals": tables.INTERVALS,
        "by_condition": by_condition,
        "sections": sections,
        "pictures": _draw(STUDY_PLOTS, directory, "", study, names),
        "unfinished": study.unfinished,
        "several_sweeps": len(study.sweeps) > 1,
        "names": names,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ksse.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = directory / "report.html"
    write_text(page, printable(environment.get_template("page.html.j2").render(context)))
    return page


def _section(study: Study, grid: Grid, names: ReadableNames) -> dict[str, Any]:
    mistakes, caption = [], ""
    if grid.best and (splits := scored_splits([grid.best])):
        job = grid.best.jobs[0]
        mistakes = confident_mistakes(job, study.method, splits[-1])
        caption = (
            f"Of {names.method(study.method)} on {SPLIT_NAMES[splits[-1]]}, in job {job.name}, "
            "by the lead of its class over the next. Wrong labels often show up here."
        )
    return {
        "title": names.choices(grid.condition),
        "findings": findings(grid, names),
        "notes": condition_notes(study, grid),
        "facts": what_was_run(grid, names),
        "methods": tables.methods_table(study, grid, names),
        "ranking": tables.ranking_table(grid, names) if len(grid.cells) > 1 else None,
        "has_unranked": len(grid.rows) > len(grid.ranked),
        "mistakes": mistakes,
        "mistakes_caption": caption,
        "pictures": [],
    }


def _draw(plots: list[Plot], directory: Path, suffix: str, *arguments: Any) -> list[Picture]:
    """Save each figure as a PDF, and return it as SVG."""
    pictures = []
    for plot in plots:
        path = directory / f"{plot.name}{suffix}.pdf"
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            # The page shows such names in the browser's fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            if (figure := plot.draw(*arguments)) is None:
                path.unlink(missing_ok=True)  # an earlier report's would pass for this one's
                continue
            with atomic_path(path) as scratch:
                figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
            figure.set_layout_engine("none")  # laid out once is enough
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        pictures.append(Picture(plot, path.stem, base64.b64encode(svg.getvalue()).decode("ascii")))
    return pictures

"""`ksse report DIR ...`: rank sweeps on validation, and write their tables, figures and page."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError
from ksse.runs.directory import RunDirectory
from ksse.runs.repair import mend

if TYPE_CHECKING:
    from ksse.report.study import Study


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ksse report", description=SUBCOMMANDS["report"])
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="runs or sweeps")
    parser.add_argument(
        "--test",
        action="store_true",
        help="score each condition's best configuration on test, and record the choice",
    )
    parser.add_argument("--method", help="the method to rank by (default: ksse)")
    parser.add_argument(
        "--output", type=Path, help="where to write (default: DIR/report, or ./report for several)"
    )
    arguments = parser.parse_intermixed_args(argv)
    first, *others = arguments.directories

    from ksse.report.files import write_report
    from ksse.report.jobs import read_jobs
    from ksse.report.names import printable
    from ksse.report.selection import select_winners
    from ksse.report.study import Study

    study = Study(read_jobs(arguments.directories), arguments.method)
    if arguments.test:
        for winner in select_winners(study):
            for job in winner.jobs:
                score_on_test(job.directory)
        study = Study(read_jobs(arguments.directories), arguments.method)
    page = write_report(study, arguments.output or (Path() if others else first) / "report")
    print(printable("\n".join([*_summary(study), f"Report: {page}"])))
    return 0


def score_on_test(job: RunDirectory) -> None:
    """Add test scores to a finished job, from its saved fits, unless it has them."""
    if job.command != "run" or job.state != "finished":
        raise InputError(f"{job.path} is not a finished run, so it cannot be scored on test")
    if job.test_reason is not None:
        return
    os.environ.update(job.record["environment"])
    # Imported here, because they load all of ksse, which a plain report does without.
    from ksse.cli.commands.run import evaluate_config
    from ksse.cli.jobs import run_job

    mend(job.path)
    run_job(job, partial(evaluate_config, test_reason="winner"))


def _summary(study: "Study") -> list[str]:
    from ksse.report import tables
    from ksse.report.findings import condition_notes, findings, notes, overview
    from ksse.report.names import Names
    from ksse.runs.tables import aligned

    def shown(table: tables.Table) -> list[str]:
        return [table.caption, aligned([table.header, *table.rows])] if table.rows else []

    names, lines = Names(), []
    for grid in study.grids:
        if study.settings:
            lines += shown(tables.ranking_table(grid, names))
        elif not study.conditions:
            lines += shown(tables.methods_table(study, grid, names))
        if study.conditions and not (study.settings and grid.rows):
            lines.append(names.choices(grid.condition))
        lines += findings(grid, names)
        lines += [f"Note: {note}" for note in condition_notes(study, grid)]
        lines += [""] * bool(study.conditions)
    for table in tables.condition_tables(study, names) if study.conditions else ():
        lines += shown(table)
    return [*lines, *overview(study), *(f"Note: {note}" for note in notes(study))]

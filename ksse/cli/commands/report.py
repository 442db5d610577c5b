"""`ksse report DIR`: rank a sweep on validation, and write its tables, figures and page."""

import argparse
from functools import partial
from pathlib import Path

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError
from ksse.runs.directory import RunDirectory


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ksse report", description=SUBCOMMANDS["report"])
    parser.add_argument("directory", type=Path, help="of a run or a sweep")
    parser.add_argument(
        "--test",
        action="store_true",
        help="score the best configuration on test, and record it; no other can follow",
    )
    parser.add_argument("--method", help="the method to rank by (default: ksse)")
    parser.add_argument("--output", type=Path, help="where to write (default: DIRECTORY/report)")
    arguments = parser.parse_args(argv)

    from ksse.report import tables
    from ksse.report.files import write_report
    from ksse.report.findings import findings, notes
    from ksse.report.grid import Grid
    from ksse.report.selection import select_winner
    from ksse.runs.repair import refuse_if_damaged
    from ksse.runs.sweep import open_runs
    from ksse.runs.tables import aligned

    refuse_if_damaged(arguments.directory.absolute())
    sweep = open_runs(arguments.directory.absolute())
    grid = Grid(sweep, arguments.method)
    if arguments.test:
        winner = select_winner(grid)
        for job in winner.jobs:
            score_on_test(job.directory)
        grid = Grid(sweep, arguments.method)
    page = write_report(grid, arguments.output or arguments.directory / "report")
    table = tables.main_table(grid)
    lines = [table.caption, aligned([table.header, *table.rows])] if table.rows else []
    lines += [*findings(grid), *(f"Note: {note}" for note in notes(grid)), f"Report: {page}"]
    print(tables.printable("\n".join(lines)))
    return 0


def score_on_test(job: RunDirectory) -> None:
    """Add test scores to a finished job, from its saved fits, unless it has them."""
    # Imported here, because they load torch, which a plain report does without.
    from ksse.cli.commands.run import evaluate_config
    from ksse.cli.jobs import run_job

    if job.command != "run" or job.state != "finished":
        raise InputError(f"{job.path} is not a finished run, so it cannot be scored on test")
    if job.test_reason is None:
        run_job(job, partial(evaluate_config, test_reason="winner"))

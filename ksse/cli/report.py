"""`ksse report DIR`: rank a sweep on validation, and write its tables, figures and page."""

import argparse
from pathlib import Path

from ksse.cli.main import SUBCOMMANDS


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

    from ksse.runs.report import tables
    from ksse.runs.report.files import write_report
    from ksse.runs.report.findings import findings, notes
    from ksse.runs.report.grid import Grid
    from ksse.runs.report.selection import select_winner
    from ksse.runs.sweep import open_runs
    from ksse.runs.tables import aligned

    sweep = open_runs(arguments.directory.absolute())
    grid = Grid(sweep, arguments.method)
    if arguments.test:
        winner = select_winner(grid)
        from ksse.cli.run import score_on_test  # loads torch, which a plain report does without

        for job in winner.jobs:
            score_on_test(job.directory)
        grid = Grid(sweep, arguments.method)
    page = write_report(grid, arguments.output or arguments.directory / "report")
    table = tables.main_table(grid)
    lines = [table.caption, aligned([table.header, *table.rows])] if table.rows else []
    lines += [*findings(grid), *(f"Note: {note}" for note in notes(grid)), f"Report: {page}"]
    print(tables.printable("\n".join(lines)))
    return 0

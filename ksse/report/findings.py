"""What a sweep shows, in a few sentences, for the terminal and the page alike."""

from collections import Counter

from ksse.report.grid import DIFFERENCE, SPLIT_NAMES, Cell, Grid, describe
from ksse.report.selection import recorded_selection
from ksse.report.tables import interval_text


def findings(grid: Grid) -> list[str]:
    states = Counter(job.state for job in grid.jobs)
    lines = ["Jobs: " + ", ".join(f"{count} {state}" for state, count in states.items()) + "."]
    if not grid.ranked:
        return [*lines, "No configuration has finished with every seed, so none is ranked."]
    winner = grid.ranked[0]
    if grid.axes:
        lines.append(f"Best of {len(grid.ranked)} on validation: {winner.label}.")
    if level := grid.level_with_winner():
        others = len(grid.ranked) - 1
        lines.append(
            f"Its lead over {len(level)} of the other {others} is within the seeds' noise."
        )
    lines += [_score(grid, winner, split) for split in grid.splits([winner])]
    return lines + _use_of_test(grid)


def notes(grid: Grid) -> list[str]:
    """What the data loader remarked on, and any channels whose solve is not to be trusted."""
    found = list({note: 0 for job in grid.finished for note in job.results["data"]["notes"]})
    solvers = (job.results["solver"] for job in grid.finished if job.results["solver"])
    statuses = sum((Counter(solver["status"]) for solver in solvers), Counter())
    doubtful = {s: count for s, count in statuses.items() if s not in ("converged", "constant")}
    if doubtful:
        counts = ", ".join(f"{count:,} {status}" for status, count in doubtful.items())
        found.append(f"Of the {statuses.total():,} channels that the jobs fitted: {counts}.")
    return found


def _score(grid: Grid, cell: Cell, split: str) -> str:
    line = f"Top-1 of {grid.method} on {SPLIT_NAMES[split]}: "
    line += interval_text(cell.estimate(grid.method, split))
    if difference := cell.estimate(grid.method, split, DIFFERENCE):
        line += f", {interval_text(difference, signed=True)} from the linear probe"
    return line + "."


def _use_of_test(grid: Grid) -> list[str]:
    reasons = {job.results["test_reason"] for job in grid.finished} - {None}
    lines = []
    if record := recorded_selection(grid.sweep):
        chosen = describe(record["choices"]) or "this configuration"
        lines.append(
            f"On {record['time'][:10]}, {chosen} was chosen for test by the validation accuracy "
            f"of {record['method']}."
        )
        if record["choices"] != grid.ranked[0].choices:
            lines.append("It is not first in this ranking, but test is used only once.")
    elif not reasons:
        lines.append("Test has not been scored. Add --test to score the winner on it, once.")
    if "every_cell" in reasons:
        lines.append(
            "This sweep was started with test=true, which scores jobs on test as they run."
        )
    if gain := grid.test_gain():
        luckiest, points = gain
        lines.append(
            f"Choosing on test would have picked {luckiest.label} and gained {points:.2f} points."
        )
    return lines

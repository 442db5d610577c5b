"""What a study shows, in a few sentences, for the terminal and the page alike."""

from collections import Counter

from ksse.report.grid import Cell, Grid, scored_splits
from ksse.report.jobs import SPLIT_NAMES
from ksse.report.names import Names
from ksse.report.selection import look_count, looks
from ksse.report.study import Study
from ksse.report.tables import interval_text


def overview(study: Study) -> list[str]:
    states = Counter(job.state for job in study.jobs)
    lines = ["Jobs: " + ", ".join(f"{count} {state}" for state, count in states.items()) + "."]
    if len(study.grids) > 1 and study.settings:
        lines.append(f"Each of the {len(study.grids)} conditions has its own ranking and winner.")
    reasons = {job.results["test_reason"] for job in study.finished}
    winners = [grid.ranked[0] for grid in study.grids if grid.ranked]
    if winners and reasons == {None}:
        lines.append("Test has not been scored. Add --test to score each winner on it, once.")
    elif any("test" not in scored_splits([winner]) for winner in winners):
        lines.append("Not every winner has been scored on test. Add --test to score the others.")
    if "every_cell" in reasons:
        lines.append("Jobs that were started with test=true were scored on test as they ran.")
    return lines


def findings(grid: Grid, names: Names) -> list[str]:
    if not grid.ranked:
        return ["No configuration has a validation score for every seed, so none is ranked."]
    winner, lines = grid.ranked[0], []
    if len(grid.cells) > 1:
        lines.append(f"Best of {len(grid.ranked)} on validation: {names.choices(winner.settings)}.")
        if grid.finished[0].record["config"].get("labels_per_class"):
            lines.append(
                "That choice used the validation labels, which are beyond labels_per_class. To "
                "stay within the budget, fix the settings beforehand."
            )
    if level := grid.level_with_winner():
        others = len(grid.ranked) - 1
        over = f" over {len(level)} of the other {others}" * (others > 1)
        lines.append(f"Its lead{over} is within the noise of seeds and samples.")
    if not grid.common_seeds:
        lines.append("The configurations have no seed in common, so their splits may differ.")
    elif any(len(cell.jobs) > len(grid.common_seeds) for cell in grid.ranked):
        lines.append(
            f"Ranks use the {len(grid.common_seeds)} seed(s) that all configurations have."
        )
    for split in scored_splits([winner]):
        lines += _score(grid, winner, split, names)
    return lines + _use_of_test(grid, names)


def notes(study: Study) -> list[str]:
    """Mixed versions, what the data loader remarked on, and channels that are not to be trusted."""
    versions = {
        attempt["versions"]["ksse"] for job in study.finished for attempt in job.record["attempts"]
    }
    found = []
    if len(versions) > 1:
        found.append(
            f"These jobs were run by different versions of ksse ({', '.join(sorted(versions))}), "
            "whose defaults and algorithms differ, so their scores may not be comparable."
        )
    if repeats := len(study.finished) - sum(len(grid.finished) for grid in study.grids):
        found.append(f"{repeats} job(s) repeat another's settings and seed, and count once.")
    found += _common_notes(study)
    solvers = (job.results["solver"] for job in study.finished if job.results["solver"])
    statuses = sum((Counter(solver["status"]) for solver in solvers), Counter())
    doubtful = {s: count for s, count in statuses.items() if s not in ("converged", "constant")}
    if doubtful:
        counts = ", ".join(f"{count:,} {status}" for status, count in doubtful.items())
        found.append(f"Of the {statuses.total():,} channels that the jobs fitted: {counts}.")
    return found


def condition_notes(study: Study, grid: Grid) -> list[str]:
    """The remarks on the data that do not hold in every condition."""
    common = _common_notes(study)
    return [note for note in _data_notes(grid) if note not in common]


def _data_notes(grid: Grid) -> list[str]:
    return list({note: 0 for job in grid.finished for note in job.results["data"]["notes"]})


def _common_notes(study: Study) -> list[str]:
    each = [_data_notes(grid) for grid in study.grids if grid.finished]
    return [note for first in each[:1] for note in first if all(note in own for own in each)]


def _score(grid: Grid, cell: Cell, split: str, names: Names) -> list[str]:
    if not (estimate := cell.estimate(grid.method, split, grid.measure.score)):
        return []
    line = f"{grid.measure.name.capitalize()} of {names.method(grid.method)} "
    line += f"on {SPLIT_NAMES[split]}: {interval_text(estimate)}"
    if difference := cell.estimate(grid.method, split, grid.measure.difference):
        line += f", {interval_text(difference, signed=True)} from the linear probe"
    return [line + "."]


def _use_of_test(grid: Grid, names: Names) -> list[str]:
    lines, earlier = [], looks(grid)
    for look in earlier if len(grid.cells) > 1 or len(earlier) > 1 else ():
        chosen = names.choices(look.cell.settings) or "this configuration"
        lines.append(
            f"On {look.record['time'][:10]}, {chosen} was chosen for test by the validation "
            f"accuracy of {names.method(look.record['method'])}"
            + (f" (look {look.record['look']})." if look_count(grid) > 1 else ".")
        )
    if look_count(grid) > 1:
        lines.append(
            "This is a second look at test: the study grew after test had been seen, "
            "so later test scores may be optimistic."
        )
    if earlier and earlier[-1].cell is not grid.ranked[0]:
        lines.append("It is not first in this ranking. Testing another would be a second look.")
    if gain := grid.test_gain():
        luckiest, points = gain
        if all(job.results["test_reason"] == "every_cell" for job in luckiest.jobs):
            lines.append(
                f"Choosing on test would have picked {names.choices(luckiest.settings)} "
                f"and gained {points:.2f} points."
            )
    return lines

"""The tables that the command line prints."""

from collections import Counter
from typing import Any

from ksse.runs.sweep import Sweep


def results_table(results: dict[str, Any]) -> str:
    data, methods = results["data"], results["methods"]
    split = "test" if results["test_reason"] else "val"
    rows = [["method", "top-1", "95% interval", "top-5", "95% interval", "vs probe (95%)"]]
    for name, method in methods.items():
        scores = method[split]
        row = [name]
        for metric in ("top1", "top5"):
            row += [
                f"{scores[metric]:.2f}",
                "{:.1f} to {:.1f}".format(*scores[f"{metric}_interval"]),
            ]
        if "probe_difference" in scores:
            low, high = scores["probe_difference_interval"]
            row.append(f"{scores['probe_difference']:+.2f} ({low:+.1f} to {high:+.1f})")
        rows.append(row)
    title = (
        f"{'Test' if split == 'test' else 'Validation'} accuracy in percent on "
        f"{data['sizes'][split]:,} samples of {len(data['classes']):,} classes, "
        f"from {data['labelled']:,} labelled samples"
    )
    return "\n".join([title, aligned(rows), *(f"Note: {note}" for note in data["notes"])])


def sweep_table(sweep: Sweep) -> str:
    """Validation alone is shown, so that nobody chooses on test by accident."""
    states = [job.state for job in sweep.jobs]
    accuracies = [
        {
            name: f"{method['val']['top1']:.2f}"
            for name, method in (job.results or {}).get("methods", {}).items()
            if "val" in method
        }
        for job in sweep.jobs
    ]
    methods = list(dict.fromkeys(name for job in accuracies for name in job))
    rows = [["job", *sweep.axes, "state", *methods]]
    failures = []
    for job, choices, state, top1 in zip(
        sweep.jobs, sweep.choices, states, accuracies, strict=True
    ):
        name = str(job.path.relative_to(sweep.path))
        rows.append([name, *choices.values(), state, *(top1.get(method, "") for method in methods)])
        if state == "failed":
            failures.append(f"Job {name} failed: {job.error}")
    title = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    subtitle = "; validation top-1 in percent" if methods else ""
    return "\n".join([f"Jobs: {title}{subtitle}", aligned(rows), *failures])


def aligned(rows: list[list[str]]) -> str:
    """The first row is the widest; others may stop short."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()
        for row in rows
    )

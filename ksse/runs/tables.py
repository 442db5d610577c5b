"""The tables that the command line prints."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ksse.runs.sweep import Sweep

_COLUMNS = {
    False: {
        "top1": "top-1",
        "top5": "top-5",
        "balanced_accuracy": "balanced",
        "macro_f1": "macro F1",
    },
    True: {
        "balanced_accuracy": "balanced",
        "macro_f1": "macro F1",
        "top1": "top-1",
        "top5": "top-5",
    },
}  # by whether the classes are uneven; the first two get intervals


def results_table(results: dict[str, Any]) -> str:
    data, methods = results["data"], results["methods"]
    split, notes = "test" if results["test_reason"] else "val", list(data["notes"])
    if split not in (first := next(iter(methods.values()))):
        return "Nothing was scored: no class has a sample to spare for validation, and test is off."
    uneven = data.get("uneven", False)
    columns = {key: title for key, title in _COLUMNS[uneven].items() if key in first[split]}
    difference = "balanced_probe_difference" if uneven else "probe_difference"
    titles = list(columns.values())
    rows = [["method", titles[0], "95% interval", titles[1], "95% interval", *titles[2:]]]
    rows[0].append("vs probe (95%)")
    for name, method in methods.items():
        scores, row = method[split], [name]
        for number, metric in enumerate(columns):
            row.append(f"{scores[metric]:.2f}")
            if number < 2:
                row.append("{:.1f} to {:.1f}".format(*scores[f"{metric}_interval"]))
        if difference in scores:
            low, high = scores[f"{difference}_interval"]
            row.append(f"{scores[difference]:+.2f} ({low:+.1f} to {high:+.1f})")
        rows.append(row)
    if uneven:
        notes.insert(0, "The classes are uneven, so balanced accuracy leads, and is compared.")
    if split == "test" and data.get("validation") == "cross_validated":
        metric = next(iter(columns))
        listed = ", ".join(
            f"{name} {method['val'][metric]:.1f}" for name, method in methods.items()
        )
        notes.append(f"Cross-validated on {first['val']['count']:,} samples: {listed}.")
    title = (
        f"{'Test' if split == 'test' else 'Validation'} accuracy in percent on "
        f"{first[split]['count']:,} samples of {len(data['classes']):,} classes, "
        f"from {data['labelled']:,} labelled samples"
    )
    return "\n".join([title, aligned(rows), *(f"Note: {note}" for note in notes)])


def leads_with_balanced_accuracy(results: Iterable[dict[str, Any]]) -> bool:
    """Where the classes are uneven, if every job has recorded it."""
    flags = [found.get("data", {}).get("uneven") for found in results]
    return any(flags) and None not in flags


def sweep_table(sweep: Sweep) -> str:
    """Validation alone is shown, so that nobody chooses on test by accident."""
    states = [job.state for job in sweep.jobs]
    results = [job.results or {} for job in sweep.jobs]
    balanced = leads_with_balanced_accuracy(filter(None, results))
    metric, measure = ("balanced_accuracy", "balanced accuracy") if balanced else ("top1", "top-1")
    accuracies = [
        {
            name: f"{method['val'][metric]:.2f}"
            for name, method in found.get("methods", {}).items()
            if "val" in method
        }
        for found in results
    ]
    methods = list(dict.fromkeys(name for job in accuracies for name in job))
    rows = [["job", *sweep.axes, "state", *methods]]
    failures = []
    for job, choices, state, row in zip(sweep.jobs, sweep.choices, states, accuracies, strict=True):
        name = str(job.path.relative_to(sweep.path))
        rows.append([name, *choices.values(), state, *(row.get(method, "") for method in methods)])
        if state == "failed":
            failures.append(f"Job {name} failed: {job.error}")
    title = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    subtitle = f"; validation {measure} in percent" if methods else ""
    return "\n".join([f"Jobs: {title}{subtitle}", aligned(rows), *failures])


def aligned(rows: list[list[str]]) -> str:
    """The first row is the widest; others may stop short."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()
        for row in rows
    )

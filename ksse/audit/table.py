"""The audit's summary and tables, as Markdown that also reads well in a terminal."""

from collections import Counter
from itertools import groupby
from typing import Any

_LEGEND = (
    "Accuracies are test top-1 in percent. Brackets hold a difference's paired 95% interval, or "
    "another value's range over seeds.\n"
    "LEAK marks rows that use test labels on purpose: their accuracies are not results."
)
_SUMMARY = {
    "default_beats_probe": "KSSE against the linear probe",
    "paper_beats_probe": "The same under the paper's protocol",
    "default_beats_backbone": "KSSE against the backbone's own classifier",
    "fft_accuracy": "The FFT solver against the exact one",
}

Row = dict[str, Any]


def audit_table(audit: dict[str, Any]) -> str:
    title = (
        f"# Audit over {len(audit['seeds'])} seeds: {audit['classes']:,} classes, "
        f"{audit['sizes']['train']:,} labelled and {audit['sizes']['test']:,} test samples"
    )
    sections = [title, _summary(audit["findings"])]
    for group, rows in groupby(audit["findings"], key=lambda row: row["group"]):
        sections += [f"## {group}", _table(list(rows))]
    return "\n\n".join([*sections, "\n".join([_LEGEND, *(f"Note: {n}" for n in audit["notes"])])])


def _summary(findings: list[Row]) -> str:
    rows = {row["key"]: row for row in findings}
    lines = [f"{text}: {rows[key]['measured']}" for key, text in _SUMMARY.items() if key in rows]
    largest = max((row for row in findings if row["leak"]), key=lambda row: row["value"])
    lines.append(f"The largest leak buys {largest['value']:.1f} points: {_lower(largest['claim'])}")
    verdicts = Counter(row["verdict"] for row in findings if not row["leak"])
    counted = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return "\n".join(f"- {line}." for line in [*lines, f"Of the claims below: {counted}"])


def _table(findings: list[Row]) -> str:
    leaks = findings[0]["leak"]
    rows = [["leak", "with it vs without", "effect"] if leaks else ["claim", "measured", "verdict"]]
    rows += [["LEAK: " * leaks + row["claim"], row["measured"], row["verdict"]] for row in findings]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _lower(text: str) -> str:
    return text[0].lower() + text[1:]

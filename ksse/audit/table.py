"""The audit's table, as Markdown that also reads well in a terminal."""

from typing import Any

_LEGEND = (
    "Accuracies are test top-1 in percent. Brackets hold a difference's paired 95% interval, or "
    "another value's range over seeds.\n"
    "LEAK marks rows that use test labels on purpose: their accuracies are not results."
)


def audit_table(audit: dict[str, Any]) -> str:
    rows = [["claim", "measured", "verdict"]]
    rows += [
        [("LEAK: " if row["leak"] else "") + row["claim"], row["measured"], row["verdict"]]
        for row in audit["findings"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    title = (
        f"Audit over {len(audit['seeds'])} seeds: {audit['classes']:,} classes, "
        f"{audit['sizes']['train']:,} labelled and {audit['sizes']['test']:,} test samples"
    )
    return "\n".join([title, "", *lines, "", _LEGEND, *(f"Note: {n}" for n in audit["notes"])])

"""The claims, each tied to the measurements that decide it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ksse.audit.design import PAPER_SIZE, AuditGrid, Cell
from ksse.audit.measurements import CLIP, LONGEST_CYCLE, PAPER_RESIDUAL
from ksse.audit.verdicts import NOT_MEASURED, Finding, beats, within
from ksse.runs.run import Stored

_PAPER_CLASSES, _PAPER_FROZEN, _PAPER_PARAMETERS = 1000, 40_000, 21.24
_PAPER_MARGIN = 6.4  # over EfficientNet-B4's own linear classifier
_TRENDS = {
    "column_weight": "rises with column weight",
    "nodes_per_class": "rises with nodes per class",
    "thawed_per_class": "falls with thawed per class",
}


@dataclass(frozen=True)
class Evidence:
    seeds: list[dict[str, Stored]]
    grid: AuditGrid
    channels: int
    backbone_parameters: int | None  # None if the features did not come from the named backbone
    backbone_hits: np.ndarray | None = None  # of its own classifier, if it knows the classes

    def values(self, stage: str, name: str) -> list[Any]:
        return [seed[stage][name] for seed in self.seeds]

    def hits(self, stage: str, name: str = "hits") -> np.ndarray:
        return np.stack(self.values(stage, name))


def findings(evidence: Evidence) -> list[Finding]:
    groups = {
        "Accuracy": _accuracy,
        "The FFT shortcut": _fft,
        "What leaks would buy": _leaks,
        "Trends": _trends,
        "Theory": _theory,
        "Surgery": _surgery,
        "Size": _parameters,
    }
    return [replace(row, group=name) for name, rows in groups.items() for row in rows(evidence)]


def _accuracy(evidence: Evidence) -> Iterator[Finding]:
    for stage, protocol in ("default", "default"), (evidence.grid.best.name, "paper"):
        for baseline, title in ("probe", "the linear probe"), ("knn", "k-NN"):
            yield beats(
                f"{protocol}_beats_{baseline}",
                f"KSSE beats {title} on the same rows, {protocol} protocol",
                evidence.hits(stage),
                evidence.hits(stage, baseline),
            )
    yield beats(
        "paper_margin",
        f"KSSE beats the probe by the paper's {_PAPER_MARGIN} points, default protocol",
        evidence.hits("default"),
        evidence.hits("default", "probe"),
        by=_PAPER_MARGIN,
    )
    if evidence.backbone_hits is not None:
        own = np.broadcast_to(evidence.backbone_hits, evidence.hits("default").shape)
        claim = "KSSE beats the backbone's own classifier, default protocol"
        yield beats("default_beats_backbone", claim, evidence.hits("default"), own)
    yield beats(
        "transductive_beats_inductive",
        "Transductive KSSE beats inductive",
        evidence.hits("default"),
        evidence.hits("default", "inductive"),
    )


def _fft(evidence: Evidence) -> Iterator[Finding]:
    exact = np.mean(evidence.values("exact_at_the_papers_tolerance", "residual"))
    for stage, setting in ("fft", "its own beta"), ("fft_at_exact_beta", "the exact beta"):
        claim = f"The FFT solver's residual is under 1e-6, at {setting}"
        residuals = evidence.values(stage, "residual")
        finding = within(stage, claim, residuals, "{:.2g}", most=PAPER_RESIDUAL)
        yield finding.noting(f"exact solver at that tolerance {exact:.0e}")
    yield beats(
        "fft_accuracy",
        "The FFT solver is within 1 point of the exact one",
        evidence.hits("fft"),
        evidence.hits("exact"),
        by=-1,
    )


def _leaks(evidence: Evidence) -> Iterator[Finding]:
    for stage, control, setting in (
        ("sorted", "exact", "long shifts"),
        ("sorted_short", "short", "short shifts"),
        ("sorted_fft", "fft", "FFT solver"),
    ):
        finding = beats(
            f"leak_{stage}",
            f"Sorting nodes by true class, {setting}",
            evidence.hits(stage),
            evidence.hits(control),
            leak=True,
        )
        converged = np.mean(evidence.values(stage, "converged"))
        yield finding if converged > 0.995 else finding.noting(f"{converged:.0%} converged")
    yield beats(
        "leak_balanced_blocks",
        "Balancing blocks by true class",
        evidence.hits("default", "balanced"),
        evidence.hits("default"),
        leak=True,
    )
    cells = evidence.grid.cells
    if None in evidence.values(cells[0].name, "validation"):
        return  # With no validation split, choosing on test has no honest control.
    hits = np.stack([evidence.hits(cell.name) for cell in cells])  # (cells, seeds, queries)
    validation = np.array([evidence.values(cell.name, "validation") for cell in cells])
    seeds = np.arange(len(evidence.seeds))
    yield beats(
        "leak_grid_on_test",
        f"Choosing among the {len(cells)} cells on test",
        hits[hits.mean(axis=2).argmax(axis=0), seeds],
        hits[validation.argmax(axis=0), seeds],
        leak=True,
    )


def _trends(evidence: Evidence) -> Iterator[Finding]:
    grid = evidence.grid
    for axis in Cell._fields:
        cells = grid.along(axis)
        worst = cells[-1] if cells[0] == grid.best else cells[0]
        values = ", ".join(str(getattr(cell, axis)) for cell in cells)
        steps = ", ".join(f"{100 * evidence.hits(cell.name).mean():.1f}" for cell in cells)
        yield beats(
            f"trend_{axis}",
            f"Accuracy {_TRENDS[axis]} ({values})",
            evidence.hits(grid.best.name),
            evidence.hits(worst.name),
        ).noting(f"in turn {steps}")
    yield beats(
        "trend_labels",
        "Control: the probe also gains from the larger graph's labelled rows",
        evidence.hits(grid.best.name, "probe"),
        evidence.hits(grid.smallest.name, "probe"),
    )


def _theory(evidence: Evidence) -> Iterator[Finding]:
    best, percent = evidence.grid.best.name, "{:.2%}"
    size = evidence.values(best, "size")[0]
    drift = f"Beta drifts under 1% over blocks, N = {size:,}"
    for name, claim, most in (
        ("beta_spread", "Beta's spread over channels is at most 0.5%", 0.005),
        ("beta_drift_median", f"{drift}: median channel", 0.01),
        ("beta_drift_max", f"{drift}: worst channel", 0.01),
    ):
        yield within(name, claim, evidence.values(best, name), percent, most=most)
    for key, stage, name, subject in (
        ("tanner_girth_here", best, "tanner_girth", f"Tanner graph, N = {size:,}"),
        ("tanner_girth", "girth", "tanner", f"Tanner graph, N = {PAPER_SIZE:,}"),
        ("interaction_girth", "girth", "interaction", f"interaction graph, N = {PAPER_SIZE:,}"),
    ):
        if stage == best and size == PAPER_SIZE:
            continue  # the next row is this one
        claim = f"Girth is at least 6: {subject}"
        finding = within(key, claim, evidence.values(stage, name), "{:g}", least=6)
        if stage == best and size < (needed := 2 * evidence.grid.best.column_weight**2):
            finding = replace(finding, verdict=NOT_MEASURED).noting(f"needs {needed:,} nodes")
        yield finding
    for name, setting in ("dobrushin", "no clip"), ("dobrushin_clipped", f"clip {CLIP}"):
        claim = f"The Dobrushin number is at most 1/4, {setting}"
        yield within(name, claim, evidence.values(best, name), "{:.2f}", most=0.25)
    claim = f"The exchange-correlation error is under 1% per node, cycles up to {LONGEST_CYCLE}"
    yield within("loop_error", claim, evidence.values(best, "loop_error"), "{:.3%}", most=0.01)


def _surgery(evidence: Evidence) -> Iterator[Finding]:
    cell, moves = evidence.grid.sparsest, evidence.values("surgery", "moves")
    claim = f"Surgery raises accuracy, column weight {cell.column_weight}"
    if not any(moves):
        yield Finding("surgery", claim, "it made no move", NOT_MEASURED)
        return
    finding = beats("surgery", claim, evidence.hits("surgery"), evidence.hits(cell.name))
    yield finding.noting(f"{np.mean(moves):.1f} moves")


def _parameters(evidence: Evidence) -> Iterator[Finding]:
    """Counted at the paper's shape, whatever the data's."""
    head, frozen = _PAPER_CLASSES * (evidence.channels + 1), _PAPER_FROZEN * evidence.channels
    for key, subject, beside_backbone in (
        ("parameters", f"backbone and a {_PAPER_CLASSES:,}-class head", head),
        ("stored_values", f"with the {_PAPER_FROZEN:,} frozen nodes' features", head + frozen),
    ):
        claim = f"At most {_PAPER_PARAMETERS}M parameters: {subject}"
        if evidence.backbone_parameters is None:
            yield Finding(key, claim, "the features are not from `backbone`", NOT_MEASURED)
        else:
            millions = (evidence.backbone_parameters + beside_backbone) / 1e6
            yield within(key, claim, [millions], "{:.2f}M", most=_PAPER_PARAMETERS)

"""What an encoder has learned: probe accuracy, and estimates of the theory's quantities."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ksse.analysis.augmentation_estimates import eigengaps, labelling_estimates, learned_spectrum
from ksse.arrays import whole_number
from ksse.errors import InputError
from ksse.estimators.baselines import LinearProbe
from ksse.evaluation.predictions import top_classes, voted_classes
from ksse.evaluation.scores import score
from ksse.modules.pretraining.encoder import Encoder
from ksse.pretrain.corpus import Corpus
from ksse.runs.tables import aligned

MEANINGS = {
    "eigenvalues": "lower estimates of the graph's, on the span of the outputs",
    "output_eigenvalues": "of E[f f^T]; the graph's only at the unconstrained optimum",
    "eigengap": "estimate of gamma_(3k/4) - gamma_k, from the eigenvalues above",
    "class_eigengap": "estimate of the drop after one eigenvalue a class",
    "alpha": "upper estimate: the probe's error on single views",
    "disagreement": "estimate of phi: the probe's classes differ within a pair",
    "class_conductance": "estimates, for the views that the probe puts in each class",
}


@dataclass(frozen=True)
class ProbeSettings:
    images: int | None = 10_000  # labelled training images; None takes all
    views: int = 8  # of each held-out image
    test: bool = False

    def __post_init__(self) -> None:
        if self.images is not None:
            whole_number(self.images, "probe.images")
        whole_number(self.views, "probe.views", minimum=2)
        if not isinstance(self.test, bool):
            raise InputError(f"probe.test must be true or false, not {self.test!r}")


def measure(
    encoder: Encoder, corpus: Corpus, probe_settings: ProbeSettings, seed: int
) -> dict[str, Any]:
    images, labels, classes = corpus.images, corpus.labels, len(corpus.classes)
    train, val = corpus.train_sample(probe_settings.images, seed), corpus.rows["val"]
    train_views = encoder.embed(images, train, views=2, seed=seed + 1)
    val_views = encoder.embed(images, val, views=probe_settings.views, seed=seed)
    estimates = learned_spectrum(encoder.project(train_views), encoder.project(val_views))
    estimates |= eigengaps(estimates["eigenvalues"], classes)
    methods: dict[str, Any] = {}
    if classes > 1:
        # The probe that votes is fitted on views, since views are what it will be shown.
        settings: dict[str, Any] = {"device": str(encoder.mean.device), "random_state": seed}
        val_plain, single_views = encoder.embed(images, val), val_views.flatten(0, 1)
        plain = LinearProbe(**settings).fit(
            encoder.embed(images, train), labels[train], val_plain, labels[val]
        )
        voter = LinearProbe(**settings).fit(
            train_views.flatten(0, 1), labels[train].repeat(2), val_views[:, 0], labels[val]
        )
        predicted = voter.predict(single_views).reshape(len(val), -1)
        estimates |= labelling_estimates(predicted, labels[val], classes)
        methods = {
            "linear_probe": {"details": plain.summary()},
            "linear_probe_vote": {"details": voter.summary() | {"views": probe_settings.views}},
        }
        for split in ("val", "test") if probe_settings.test else ("val",):
            rows = corpus.rows[split]
            features = val_plain if split == "val" else encoder.embed(images, rows)
            first = _ranked(plain.predict_proba(features), plain)
            second = _ranked(
                encoder.vote(voter, images, rows, views=probe_settings.views, seed=seed), voter
            )
            methods["linear_probe"][split] = score(first, labels[rows], classes, None)
            methods["linear_probe_vote"][split] = score(second, labels[rows], classes, first)
    sizes = {split: len(rows) for split, rows in corpus.rows.items()}
    data = {"classes": corpus.classes, "channels": val_views.shape[2], "labelled": len(train)}
    return {
        "data": data | {"sizes": sizes, "notes": corpus.notes},
        "methods": methods,
        "test_reason": "run" if probe_settings.test and methods else None,
        "estimates": estimates,
        "estimate_notes": {name: text for name, text in MEANINGS.items() if name in estimates},
    }


def estimates_table(results: dict[str, Any]) -> str:
    rows = [["quantity", "value", "what it is"]]
    for name, meaning in results["estimate_notes"].items():
        value = results["estimates"][name]
        if name == "class_conductance":
            known = [conductance for conductance in value if conductance is not None]
            rows.append([name, f"{min(known):.3f} to {max(known):.3f}", meaning])
        elif isinstance(value, list):
            shown = " ".join(f"{number:.3f}" for number in value[:3])
            rows.append([name, f"{shown} ... {value[-1]:.3f} ({len(value)})", meaning])
        elif value is not None:
            rows.append([name, f"{value:.3f}", meaning])
    count = results["data"]["sizes"]["val"]
    return f"The augmentation graph, estimated on {count:,} validation images\n{aligned(rows)}"


def _ranked(scores: np.ndarray, probe: LinearProbe) -> np.ndarray:
    precedence = np.arange(probe.classes_.max() + 1)
    return voted_classes(top_classes(scores, probe.classes_, precedence))

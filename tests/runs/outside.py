"""What a researcher might write outside the package, and some heads that misbehave."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import ksse


def note(ledger_path, word):
    if ledger_path:
        with Path(ledger_path).open("a") as ledger:
            ledger.write(f"{word}\n")


def random_matchings(size, column_weight, seed, ledger_path=None):
    note(ledger_path, "graph")
    generator = np.random.default_rng(seed)
    edges = np.concatenate(
        [np.c_[np.arange(size), generator.permutation(size)] for _ in range(column_weight)]
    )
    edges = np.unique(np.sort(edges[edges[:, 0] != edges[:, 1]], axis=1), axis=0)
    return ksse.Graph.from_edges(edges, size)


class CauchyAffinity(ksse.Affinity):
    def __init__(self, width=1.0, clip=None):
        super().__init__("1 / (1 + d * d)", width, clip)


def watcher(variable, ledger_path, company=1):
    """A head that notes a variable of its job's environment, and waits for other jobs to start."""
    note(ledger_path, f"{os.environ.get(variable)} {os.getpid()} {os.getppid()}")
    while len(Path(ledger_path).read_text().splitlines()) < company:
        time.sleep(0.02)
    return Head()


def recipe_with_ctrl_c(**settings):
    """The paper's recipe, interrupted at its first step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from ksse.modules.head import LightningRecipe

    def press(*_):
        Path("pressed").touch()
        signal.raise_signal(signal.SIGINT)

    register_optimizer_step_post_hook(press)
    return LightningRecipe(**settings)


class Head:
    """No scikit-learn base class: fit, predict_proba and classes_ are all that a run needs."""

    def __init__(self, mood="calm", ledger_path=None, wait_path=None):
        self.mood, self.ledger_path, self.wait_path = mood, ledger_path, wait_path

    def fit(self, features, labels, X_unlabelled=None):
        extra = "" if X_unlabelled is None else f" and {len(X_unlabelled)} unlabelled"
        note(self.ledger_path, f"fit {len(labels)}{extra}")
        if self.mood == "careless":
            features += np.random.normal(size=features.shape)  # noqa: NPY002
        if self.mood == "raises":
            raise ZeroDivisionError("a bug in the head")
        if self.mood == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.wait_path and not Path(self.wait_path).exists():
            time.sleep(0.02)
        self.inner = LogisticRegression().fit(features, labels)
        self.classes_ = self.inner.classes_
        return self

    def predict_proba(self, features):
        return self.inner.predict_proba(features)

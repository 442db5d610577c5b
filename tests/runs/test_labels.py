"""Which labels each fit of a run learns from, and the files that let users check its scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import ksse as library
from ksse.runs.model import load_model
from tests.estimators.samples import blobs
from tests.runs.harness import read_json

ONLY_KSSE_AND_PROBE = ["methods.self_consistent=null", "methods.knn=null"]
SPY = ["+methods.spy._target_=tests.runs.test_labels.Spy"]


class Spy:
    """Records how many rows each fit gets, and refuses to score a row that it has learned from."""

    def fit(self, X, y, X_val=None, y_val=None):
        with open("fits", "a") as ledger:  # noqa: PTH123
            ledger.write(f"{len(y)}+{0 if y_val is None else len(y_val)} ")
        self.seen, self.classes_ = {row.tobytes() for row in X}, np.unique(y)
        return self

    def predict_proba(self, X):
        assert not self.seen & {row.tobytes() for row in X}
        return np.full((len(X), len(self.classes_)), 1 / len(self.classes_))


class NeedsValidation(Spy):
    def fit(self, X, y, X_val, y_val):
        super().fit(X, y, X_val, y_val)
        self.seen |= {row.tobytes() for row in X_val}
        return self


@pytest.fixture
def run(ksse, tmp_path):
    def start(*overrides, names=None, **per_class):
        arrays = {}
        for seed, (split, count) in enumerate(per_class.items()):
            X, y = blobs(count, channels=12, seed=seed)
            arrays |= {f"{split}_features": X, f"{split}_labels": y if names is None else names[y]}
        np.savez(tmp_path / "data.npz", **arrays)
        data = "data=features", "data.path=data.npz", "cache_dir=cache"
        folder = f"run-{len(list(tmp_path.glob('run-*')))}"
        outcome = ksse(*data, *overrides, f"hydra.run.dir={folder}").succeeded()
        return tmp_path / folder, outcome, read_json(tmp_path / folder / "results.json")

    return start


@pytest.mark.parametrize(
    ("sizes", "overrides", "validation", "fits", "in_model"),
    [
        ({"train": 400}, [], "held_out", "1024+256 1280+0", 1600),
        ({"train": 300, "test": 9}, [], "held_out", "960+240 1200+0", 1200),
        ({"train": 50, "val": 5, "test": 9}, [], "given", "200+20", 200),
        ({"train": 3}, [], "cross_validated", "8+0 4+0 4+0", 12),
        ({"train": 1, "test": 9}, [], "none", "4+0", 4),
        ({"train": 50, "val": 5, "test": 9}, ["labels_per_class=2"], "given", "8+0", 8),
        ({"train": 3, "test": 9}, ["labels_per_class=3"], "none", "12+0", 12),
        ({"train": 50}, ["protocol=paper"], "held_out", "128+32", 128),
    ],
)
def test_no_label_is_wasted_or_scored_on_itself(
    run, tmp_path, sizes, overrides, validation, fits, in_model
):
    path, outcome, results = run(*SPY, *ONLY_KSSE_AND_PROBE, *overrides, **sizes)
    assert results["data"]["validation"] == validation
    assert (tmp_path / "fits").read_text().strip() == fits
    assert len(load_model(path).estimator("ksse").training_rows_) == in_model
    refitted = in_model > results["data"]["labelled"]
    assert (f"fitted afterwards, on all {in_model:,} labels" in outcome.out) == refitted


@pytest.mark.parametrize(
    ("overrides", "fits"),
    [([], "32+8" + " 24+8" * 5), (["labels_per_class=5"], "16+4")],
    ids=["cross-validated", "under a budget"],
)
def test_a_head_that_needs_validation_gets_a_part_of_its_own_rows(run, tmp_path, overrides, fits):
    head = "+methods.spy._target_=tests.runs.test_labels.NeedsValidation"
    run(head, *ONLY_KSSE_AND_PROBE, *overrides, train=10, test=9)
    assert (tmp_path / "fits").read_text().strip() == fits


def test_a_budget_shares_no_tuned_fit_and_a_choice_under_it_is_flagged(ksse, tmp_path):
    splits = {name: blobs(9, seed=seed) for seed, name in enumerate(("train", "val", "test"))}
    arrays = {
        f"{name}_{key}": v for name in splits for key, v in zip("xy", splits[name], strict=True)
    }
    np.savez(tmp_path / "data.npz", **arrays)
    data = "data=features", "data.path=data.npz", *SPY, *ONLY_KSSE_AND_PROBE
    axes = "labels_per_class=null,9", "graph.column_weight=8,9"
    ksse("-m", *data, *axes, "hydra.sweep.dir=sweep").succeeded()
    assert (tmp_path / "fits").read_text().split() == ["36+36", "36+0"]
    assert ksse("report", "sweep").succeeded().out.count("beyond labels_per_class") == 1


def test_the_refit_keeps_the_settings_that_validation_chose(run):
    path, _, results = run("methods.ksse=null", *ONLY_KSSE_AND_PROBE, train=300, test=50)
    (X, y), (X_test, y_test) = blobs(300, channels=12), blobs(50, channels=12, seed=1)
    held = np.isin(np.arange(len(y)), read_json(path / "split.json")["validation_indices"])
    for name, model in (
        ("linear_probe", library.LinearProbe()),
        (
            "ksse_inductive",
            library.KSSEClassifier("inductive"),
        ),
    ):
        scores = results["methods"][name]
        model.fit(X[~held], y[~held], X[held], y[held])
        assert scores["val"]["top1"] == pytest.approx(100 * model.score(X[held], y[held]))
        model.fit(X, y, tuned=model.summary())
        assert scores["test"]["top1"] == pytest.approx(100 * model.score(X_test, y_test))
        saved = load_model(path).predict_proba(X_test, name)
        np.testing.assert_allclose(saved, model.predict_proba(X_test), atol=1e-3)


def test_in_a_sweep_only_the_winner_is_fitted_again(ksse, tmp_path):
    X, y = blobs(400, channels=12)
    np.savez(tmp_path / "data.npz", train_features=X, train_labels=y)
    data = "data=features", "data.path=data.npz", "cache_dir=cache", *ONLY_KSSE_AND_PROBE
    ksse("-m", *data, "graph.column_weight=8,30", "hydra.sweep.dir=sweep").succeeded()

    def labels_in_models():
        models = map(load_model, tmp_path.glob("sweep/*/model.pt"))
        return sorted(len(model.estimator("ksse").training_rows_) for model in models)

    assert labels_in_models() == [1024, 1024]
    ksse("report", "sweep", "--test").succeeded()
    assert labels_in_models() == [1024, 1600]


def test_the_csv_gives_the_table_and_uneven_classes_lead_with_balanced_scores(run):
    names = np.array(["=1+1", "b, c", "d", "é"])
    path, outcome, results = run(train=[80, 40, 10, 10], test=[60, 30, 10, 5], names=names)
    assert outcome.out.splitlines()[1].split()[1] == "balanced"
    table = pd.read_csv(path / "predictions.csv")
    assert "'=1+1" in set(table["true_class"]) and table["path"].is_unique
    for split, rows in table.groupby("split"):
        for name, method in results["methods"].items():
            pair, scores = (rows["true_class"], rows[f"{name}_class"]), method[split]
            assert scores["count"] == len(rows) and rows[f"{name}_margin"].between(0, 1).all()
            assert [scores[key] / 100 for key in ("top1", "balanced_accuracy", "macro_f1")] == (
                pytest.approx(
                    [
                        metrics.accuracy_score(*pair),
                        metrics.balanced_accuracy_score(*pair),
                        metrics.f1_score(*pair, average="macro"),
                    ]
                )
            )


def test_no_score_depends_on_the_order_of_the_classes(run):
    voters = "+methods.votes={_target_:sklearn.neighbors.KNeighborsClassifier,n_neighbors:2}"
    settings = voters, "+methods.knn.n_neighbours=1", "methods.self_consistent=null"
    one, other = (
        run(*settings, train=30, val=10, test=60, names=np.array(list(names)))[2]["methods"]
        for names in ("abcd", "dcba")
    )
    assert one["knn"]["test"]["top5"] == one["knn"]["test"]["top1"] < 100
    for name in one:
        for key in "top1", "top5", "macro_f1":
            assert one[name]["test"][key] == pytest.approx(other[name]["test"][key])


def test_a_pipeline_with_the_embedding_is_a_method_and_gets_the_runs_settings(run):
    steps = "{_target_:ksse.KSSEEmbedding},{_target_:sklearn.linear_model.LogisticRegression}"
    method = f"+methods.own={{_target_:sklearn.pipeline.make_pipeline,_args_:[{steps}]}}"
    path, _, _ = run(method, "seed=3", "graph.column_weight=9", train=30, val=10, test=20)
    own = make_pipeline(
        library.KSSEEmbedding(column_weight=9, random_state=3), LogisticRegression()
    )
    expected = own.fit(*blobs(30, channels=12)).predict_proba(blobs(20, channels=12, seed=2)[0])
    found = torch.load(path / "predictions.pt")["test"]["methods"]["own"]["probabilities"]
    np.testing.assert_allclose(found[:, 0], expected.max(1), atol=1e-3)


class Witness(Callback):
    def setup(self, trainer, module, stage):
        with open("witnessed", "a") as ledger:  # noqa: PTH123
            ledger.write(f"{stage} {type(module.classifier).__name__}\n")


def test_the_solver_runs_under_a_trainer_with_the_users_callbacks(run, tmp_path):
    witness = "+trainer.callbacks.witness._target_=tests.runs.test_labels.Witness"
    run(witness, train=30, val=10, test=20)
    seen = (tmp_path / "witnessed").read_text()
    assert "fit KSSEClassifier" in seen.replace("TrainerFn.FITTING", "fit")
    assert seen.count("KSSEClassifier") == 2 * 3

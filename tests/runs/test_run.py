import subprocess

import numpy as np
import pytest
import torch
import yaml

import ksse as library
from ksse.cli.arguments import SUBCOMMANDS
from ksse.cli.commands.run import load_dataset
from ksse.devices import usable_gpus
from ksse.estimators.baselines import LinearProbe
from ksse.features.sets import SPLITS
from ksse.runs.model import load_model
from tests.runs.harness import HEAD, ROOT, assert_same_predictions, read_json, run_fresh


def test_results_equal_the_python_api(reference):
    run, outcome, _ = reference
    arrays = np.load(yaml.safe_load((run / "config.yaml").read_text())["data"]["path"])
    X, y, X_val, y_val, X_test, y_test = (
        arrays[f"{split}_{part}"] for split in SPLITS for part in ("features", "labels")
    )
    methods = read_json(run / "results.json")["methods"]
    model = load_model(run)
    for name, estimator in {
        "ksse": library.KSSEClassifier(thawed_per_class=5),
        "ksse_inductive": library.KSSEClassifier("inductive", thawed_per_class=5),
        "self_consistent": library.SelfConsistentClassifier(),
        "linear_probe": LinearProbe(),
    }.items():
        expected = estimator.fit(X, y, X_val, y_val).predict_proba(X_test)
        top1 = 100 * np.mean(expected.argmax(1) == y_test)
        assert top1 > 50
        assert methods[name]["test"]["top1"] == pytest.approx(top1)
        np.testing.assert_allclose(model.predict_proba(X_test, name), expected, atol=1e-3)
        row = next(line for line in outcome.out.splitlines() if line.split()[0] == name)
        assert row.split()[1] == f"{top1:.2f}"
    assert {"val", "test"} <= methods["knn"].keys()
    assert methods["ksse"]["test"]["probe_difference"] == pytest.approx(
        methods["ksse"]["test"]["top1"] - methods["linear_probe"]["test"]["top1"]
    )


def test_a_run_records_where_it_came_from(reference):
    record = read_json(reference[0] / "run.json")
    (attempt,) = record["attempts"]
    assert attempt["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert attempt["seed"] == 0
    assert attempt["hardware"]["cores"] >= 1
    if (ROOT / ".git").exists():
        commit = attempt["git"]["ksse"]["commit"]
        subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, check=True)
    results = read_json(reference[0] / "results.json")
    assert record["data_fingerprint"] == results["data"]["fingerprint"]
    assert {"features", "graph", "solve", "ksse.test"} <= results["seconds"].keys()


def test_commands_use_the_gpus_that_the_machine_has(reference):
    gpus = [torch.cuda.get_device_name(number) for number in range(usable_gpus())]
    assert read_json(reference[0] / "run.json")["attempts"][0]["hardware"]["gpus"] == gpus
    backend = read_json(reference[0] / "results.json")["solver"]["backend"]
    assert (backend == "numba") == (not gpus)


def test_every_stored_file_is_versioned_and_loads_without_code(reference):
    found = {}
    for path in [*reference[0].rglob("*.pt"), *reference[0].rglob("*.json")]:
        stored = torch.load(path, weights_only=True) if path.suffix == ".pt" else read_json(path)
        kind = "stages" if path.parent.name == "stages" else path.name
        found.setdefault(kind, set()).add((stored["format"], stored["version"]))
    # A change here needs a migration, and a sample of the old version in test_stored_files.py.
    assert found == {
        "model.pt": {("ksse-model", 2)},
        "predictions.pt": {("ksse-predictions", 1)},
        "results.json": {("ksse-results", 1)},
        "run.json": {("ksse-run", 2)},
        "split.json": {("ksse-split", 1)},
        "stages": {("ksse-stage", 1)},
    }


def test_test_labels_change_nothing_but_the_test_scores(ksse, tiny, reference, tmp_path):
    arrays = dict(np.load(read_json(reference[0] / "run.json")["config"]["data"]["path"]))
    arrays["test_labels"] = np.roll(arrays["test_labels"], 15)
    np.savez(tmp_path / "wrong.npz", **arrays)
    ksse(*tiny, "data.path=wrong.npz", "hydra.run.dir=run").succeeded()
    ours, theirs = (torch.load(run / "predictions.pt") for run in (tmp_path / "run", reference[0]))
    torch.testing.assert_close(ours["test"]["methods"], theirs["test"]["methods"], rtol=0, atol=0)
    assert read_json(tmp_path / "run/results.json")["methods"]["ksse"]["test"]["top1"] < 30


def test_the_paper_protocol_gives_baselines_the_frozen_rows_alone(ksse, tiny, tmp_path):
    ledger = "+methods.own.ledger_path=ledger"
    ksse(*tiny, "protocol=paper", "graph.size=60", HEAD, ledger, "hydra.run.dir=run").succeeded()
    assert (tmp_path / "ledger").read_text() == "fit 40\n"
    assert read_json(tmp_path / "run/results.json")["data"]["labelled"] == 40


def test_a_graph_file_and_awkward_paths(ksse, tiny, make_features, tmp_path):
    folder = tmp_path / "données (1), v2"
    folder.mkdir()
    library.write_qc(library.qc_graph(80, 9), folder / "graph.txt")
    data = make_features(tmp_path / "mes données [2].npz")
    ksse(
        *tiny,
        f"data.path={data.name}",
        "graph=file",
        f"graph.path={folder.name}/graph.txt",
        "hydra.run.dir=a run é",
    ).succeeded()
    details = read_json(tmp_path / "a run é/results.json")["methods"]["ksse"]["details"]
    assert details["graph_size"] == 80


@pytest.mark.parametrize("style", ["--from {}", "--config-path {} --config-name config"])
def test_a_saved_config_starts_a_fresh_run(ksse, reference, tmp_path, style):
    saved = style.format(reference[0]).split()
    ksse(*saved, "hydra.run.dir=same").succeeded()
    assert_same_predictions(tmp_path / "same", reference[0])


def test_overrides_reach_the_methods_of_a_saved_config(ksse, reference, tmp_path):
    overrides = ["graph.column_weight=7", "affinity=gaussian", "affinity.width=2"]
    ksse("--from", reference[0] / "config.yaml", *overrides, "hydra.run.dir=run").succeeded()
    details = read_json(tmp_path / "run/results.json")["methods"]["ksse"]["details"]
    assert details["column_weight"] == 7
    affinity = read_json(tmp_path / "run/run.json")["config"]["affinity"]
    assert affinity == {"_target_": "ksse.GaussianAffinity", "width": 2, "clip": None}


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("graph.colum_weight=3", "did you mean graph.column_weight?"),
        ("+graph.colum_weight=3", "unknown key graph.colum_weight"),
        ("affinity=gauss", "choose from auto, formula, gaussian, paper"),
        ("affinity=formula", "affinity.formula is required"),
        ("affinity.clip=-1", "clip must be a positive number"),
        ("+affinity.colour=1", "colour"),
        ("seed=0,1", "add -m"),
        ("seed=[", "bad config"),
        ("seed=x", "seed"),
        ("resme", "neither a command nor"),
        ("--sweep", "--sweep"),
        ("data.path=absent.npz", "absent.npz"),
        ("graph.size=10", "graph"),
        ("graph.family._target_=nowhere.graph", "PYTHONPATH"),
        ("+column_weight=3", "no key column_weight"),
        ("+validation.fractoin=0.1", "did you mean validation.fraction?"),
        ("column_weight=3", "did you mean graph.column_weight?"),
        ("data.lables_path=a", "did you mean data.labels_path?"),
        ("methods.knn.n_neighbours=3", "+methods.knn.n_neighbours=VALUE adds one"),
        ("methods.knn=3", "methods.knn needs"),
        ("test=1", "auto, true or false"),
        ("+hydra.job.env_set.WANDB_API_KEY=abc", "wandb login"),
        ("solver.backend=abacus", "abacus"),
        ("+logger.api_key=abc", "wandb login"),
        ("hydra.run.dir=/dev/null/run", "/dev/null/run"),
    ],
)
def test_a_mistake_gets_one_line(ksse, tiny, override, phrase):
    ksse(*tiny, override).refused(phrase)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["graph.size=50", "graph.column_weight=60"], "column"),
        (["solver.backend=abacus"], "abacus"),
        (["graph=file", "graph.path=halves.txt"], "disconnected"),
        (["data.path=images"], "data=folder"),
    ],
)
def test_a_mistake_that_needs_no_data_costs_no_extraction(ksse, tmp_path, overrides, phrase):
    (tmp_path / "halves.txt").write_text("1 1 20\n2&6\n")
    outcome = ksse("cache_dir=cache", *overrides).refused(phrase)
    assert len(outcome.err.splitlines()) == 1
    assert not (tmp_path / "cache").exists()


def test_unlabelled_rows_reach_the_heads_that_take_them(ksse, tiny, tmp_path):
    ledger = "+methods.own.ledger_path=ledger"
    ksse(*tiny, "labels_per_class=3", HEAD, ledger, "hydra.run.dir=run").succeeded()
    assert (tmp_path / "ledger").read_text() == "fit 12 and 84 unlabelled\n"

    run = tmp_path / "run"
    sets = load_dataset(read_json(run / "run.json")["config"])
    with_them, without = (
        library.SelfConsistentClassifier()
        .fit(sets.train.features, sets.train.labels, X_unlabelled=unlabelled)
        .predict_proba(sets.test.features)
        for unlabelled in (sets.unlabelled, None)
    )
    saved = load_model(run).predict_proba(sets.test.features, "self_consistent")
    np.testing.assert_allclose(saved, with_them, atol=1e-4)
    assert not np.allclose(saved, without, atol=1e-4)


def test_features_with_a_nan_get_one_line(ksse, tiny, make_features, tmp_path):
    arrays = dict(np.load(make_features(tmp_path / "bad.npz")))
    arrays["test_features"][3, 4] = np.nan
    np.savez(tmp_path / "bad.npz", **arrays)
    assert len(ksse(*tiny, "data.path=bad.npz").refused("NaN").err.splitlines()) == 1


def test_a_bug_gets_one_line_and_a_saved_traceback(ksse, tiny, tmp_path):
    outcome = ksse(*tiny, HEAD, "+methods.own.mood=raises", "hydra.run.dir=run")
    outcome.refused("ZeroDivisionError: a bug in the head", "traceback.txt")
    assert "outside.py" in (tmp_path / "run/traceback.txt").read_text()


def test_a_mistyped_path_does_not_block_the_corrected_command(ksse, tiny):
    ksse(*tiny, "graph.size=150", "data.path=absent.npz", "hydra.run.dir=run").refused("absent.npz")
    ksse(*tiny, "hydra.run.dir=run").succeeded()


def test_help_lists_every_subcommand_without_loading_a_library():
    shown = run_fresh(["--help"], ROOT, runner=["-X", "importtime"]).succeeded()
    assert all(f"\n  {name} " in shown.out for name in SUBCOMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in shown.err.splitlines()}
    assert "ksse.errors" in imported
    assert not imported & {"torch", "numpy", "hydra", "lightning", "wandb"}

import json

import networkx as nx
import numpy as np
import pytest
from PIL import Image

from ksse import GaussianAffinity, qc_graph, write_qc
from ksse.runs.model import load_model
from tests import truth
from tests.analysis import brute_force as brute
from tests.audit.audits import main, save_features


def diagnosed(path, out, *options):
    assert main(["diagnose", str(path), "--out", str(out), "--channels", "2", *options]) == 0
    assert np.asarray(Image.open(out / "diagnosis.png")).std() > 0
    assert (out / "diagnosis.pdf").read_bytes().startswith(b"%PDF")
    return json.loads((out / "diagnosis.json").read_text())


def test_a_graph_files_diagnosis_matches_an_exhaustive_search(tmp_path, capsys):
    graph = qc_graph(61, 4)
    write_qc(graph, tmp_path / "graph.txt")
    found = diagnosed(tmp_path / "graph.txt", tmp_path / "out")
    counts = [len(brute.cycles_of(graph, length)) for length in (3, 4, 5)]
    assert [entry["count"] for entry in found["cycles"]] == counts
    assert found["graph"]["interaction_girth"] == nx.girth(brute.to_networkx(graph))
    assert found["graph"]["non_backtracking_radius"] == pytest.approx(7)
    assert found["trapping_sets"]["harmful"] and found["descents"]["d2"] >= 0
    text = capsys.readouterr().out
    assert f"{counts[-1]:,}" in text and "Gaussian noise" in text and "not a certificate" in text
    assert "Harmful" not in text and "Conclusion: nothing here speaks against" in text


def test_a_run_is_diagnosed_on_its_own_graph_and_features(tmp_path):
    run, data = tmp_path / "run", save_features(tmp_path / "features.npz", 0.6, channels=6)
    assert main([*data, "graph.size=100", "graph.column_weight=6", f"hydra.run.dir={run}"]) == 0
    found = diagnosed(run, tmp_path / "out", "--longest-cycle", "4")
    fitted = load_model(run).estimator("ksse")
    graph, edges = fitted.graph_, fitted.graph_.edges()
    for index, channel in enumerate(found["channels"]):
        values = fitted.node_features_[:, [channel["channel"]]]
        couplings = GaussianAffinity(2).edge_couplings(values, edges)[:, 0].numpy()
        beta = truth.first_crossing(edges.numpy(), couplings, 100)
        assert channel["beta"] == pytest.approx(beta, rel=1e-3)
        products = brute.cycle_products(graph, np.tanh(beta * couplings), 4)
        assert found["cycles"][1]["frustrated"][index] == pytest.approx((products < 0).mean())
    assert len(found["channels"]) == 2


@pytest.mark.parametrize("text", ["1 1 12\n1\n", "2 2 5\n-1 0\n-1 -1\n"])
def test_a_graph_with_no_crossing_still_has_its_structure_shown(text, tmp_path, capsys):
    (tmp_path / "graph.txt").write_text(text)
    found = diagnosed(tmp_path / "graph.txt", tmp_path / "out")
    assert found["graph"]["tanner_girth"] is None and not found["channels"]
    assert "Conclusion: prefer another graph" in capsys.readouterr().out


def test_bad_input_is_named_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("not a graph")
    np.savez(tmp_path / "features.npz", train_features=np.eye(3))
    for arguments, cause in (
        (["missing.txt"], "missing.txt"),
        (["notes.txt"], "notes.txt"),
        (["features.npz"], "takes a run directory"),
        (["sweep"], "one of its jobs"),
        (["."], "model.pt"),
        (["notes.txt", "--starts", "3"], "--starts"),
    ):
        assert main(["diagnose", *arguments]) == 1
        assert cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("diagnosis*"))

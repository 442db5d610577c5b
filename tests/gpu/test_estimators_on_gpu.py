"""Every estimator on the second stand-in GPU: same answers, and the features cross once."""

import logging
from functools import partial

import numpy as np
import pytest
import torch

import ksse
from ksse.estimators import dense
from ksse.estimators.base import restore_estimator
from ksse.estimators.self_consistent import loop
from ksse.solver.fft import FFTSolver
from tests.estimators.samples import blobs
from tests.estimators.test_classifier import RecordingSolver

(X, Y), (QUERIES, _) = blobs(40, channels=6), blobs(15, channels=6, seed=1)
SMALL = {"column_weight": 12}
ESTIMATORS = {
    "probe": ksse.LinearProbe,
    "weighted probe": partial(ksse.LinearProbe, class_weight={0: 2}),
    "knn": ksse.WeightedKNN,
    "ksse": partial(ksse.KSSEClassifier, **SMALL),
    "inductive ksse": partial(ksse.KSSEClassifier, "inductive", **SMALL),
    "paper": partial(ksse.KSSEClassifier, protocol="paper", reuse_beta=True, **SMALL),
    "fft": partial(ksse.KSSEClassifier, solver=FFTSolver(), **SMALL),
    "embedding": partial(ksse.KSSEEmbedding, **SMALL),
    "inductive embedding": partial(ksse.KSSEEmbedding, "inductive", **SMALL),
    "self-consistent": ksse.SelfConsistentClassifier,
    "inductive self-consistent": partial(ksse.SelfConsistentClassifier, "inductive"),
}


def answers(model, queries=QUERIES):
    found = (getattr(model, "predict_proba", None) or model.transform)(queries)
    assert isinstance(found, np.ndarray)
    return found


def stored_tensors(state):
    if isinstance(state, dict | list | tuple):
        for value in state.values() if isinstance(state, dict) else state:
            yield from stored_tensors(value)
    elif isinstance(state, torch.Tensor):
        yield state


@pytest.mark.parametrize("name", ESTIMATORS)
def test_gives_the_cpus_answers_and_uses_only_its_own_gpu(gpu, name):
    expected = answers(ESTIMATORS[name](device="cpu").fit(X, Y))
    assert not gpu.touched
    model = ESTIMATORS[name](device="cuda:1").fit(X, Y)
    found = answers(model)
    np.testing.assert_allclose(found, expected, atol=0.03)

    state = model.state()
    assert all(tensor.is_cpu for tensor in stored_tensors(state))
    unstored = {"solver": FFTSolver()} if name == "fft" else {}
    restored = restore_estimator(state, device="cuda:1", **unstored)
    np.testing.assert_array_equal(answers(restored, torch.tensor(QUERIES).cuda(1)), found)
    answers(restored, QUERIES[:1])
    assert gpu.touched == {1} and gpu.current == 0


@pytest.mark.parametrize("name", ["probe", "knn", "ksse", "inductive ksse", "self-consistent"])
def test_features_cross_once(gpu, name):
    rng = np.random.default_rng(0)
    # Wide rows outweigh their labels and indices, but the kernel's shim is slow for each channel.
    shape = (400, 1000) if "ksse" not in name else (3000, 24)
    features, queries = rng.standard_normal((2, *shape), dtype=np.float32)
    labels = features[:, :3].argmax(1)
    options = {"thawed_per_class": 200} if name == "ksse" else {}
    model = ESTIMATORS[name](device="cuda:1", **options).fit(features, labels)
    answers(model, queries[:600])
    given = features.nbytes + queries[:600].nbytes
    assert given <= gpu.uploaded < 2 * given and gpu.downloaded < given / 2


def test_a_graph_too_large_for_the_gpu_is_solved_from_host_memory(gpu, monkeypatch):
    expected = answers(ESTIMATORS["ksse"](device="cuda:1").fit(X, Y))
    monkeypatch.setattr(dense, "free_gpu_memory", lambda _: 6 * 4 * 500 * X.shape[1])
    solver = RecordingSolver()
    found = answers(ESTIMATORS["ksse"](device="cuda:1", solver=solver).fit(X, Y))
    assert [features.is_cpu for features, _ in solver.calls] == [True, True]
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_self_consistent_loop_stays_within_its_estimate_or_leaves_the_gpu(
    gpu, monkeypatch, caplog
):
    monkeypatch.setattr(loop, "_VALUES_PER_GROUP", 1 << 16)
    monkeypatch.setattr(loop, "_EXACT_SEARCH_ROWS", 0)
    rng = np.random.default_rng(0)
    centres, labels = rng.standard_normal((800, 16), dtype=np.float32), np.arange(2400) % 800
    rows = centres[labels] + 0.1 * rng.standard_normal((2400, 16), dtype=np.float32)
    model = ksse.SelfConsistentClassifier(operator="laplacian", device="cuda:1")
    model.fit(rows[:800], labels[:800])
    needed = loop.working_memory(2400, 16, model._settings(torch.device("cuda:1")))
    for spare, on_gpu in ((needed + rows.nbytes, True), (needed // 2, False)):
        gpu.memory = gpu.allocated[1] + spare
        gpu.reset()
        with caplog.at_level(logging.WARNING, logger="ksse"):
            assert model.score(rows[800:], labels[800:]) > 0.9
        assert ("runs on the CPU" not in caplog.text) == (gpu.peak > needed / 2) == on_gpu

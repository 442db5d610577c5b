"""Estimates from sampled views, against a finite graph whose quantities are known exactly."""

import numpy as np
import pytest
import torch

from ksse.analysis.augmentation_estimates import eigengaps, labelling_estimates, learned_spectrum
from ksse.analysis.augmentation_graph import AugmentationGraph

LABELS, VIEW_LABELS = np.arange(3).repeat(5), np.arange(3).repeat(4)


@pytest.fixture(scope="module")
def graph():
    kernel = np.random.default_rng(0).gamma(0.5, size=(15, 12))
    kernel *= np.where(LABELS[:, None] == VIEW_LABELS, 1, 0.05)
    return AugmentationGraph(kernel / kernel.sum(1, keepdims=True))


def sample(graph, images, views=4):
    examples = torch.multinomial(graph.prior, images, replacement=True)
    return examples, torch.multinomial(graph.kernel[examples], views, replacement=True)


def test_eigenvalues_are_found_through_any_mixing_and_repeated_outputs(graph):
    torch.manual_seed(0)
    table, truth = graph.optimal_features(6), graph.spectrum[0][:6].tolist()
    fitting, held_out = (table[sample(graph, 20_000)[1]] for _ in range(2))
    found = learned_spectrum(fitting, held_out)
    assert found["output_eigenvalues"] == pytest.approx(truth, abs=0.02)
    mixing = torch.randn(6, 9, dtype=torch.float64)
    found = learned_spectrum(fitting @ mixing, held_out @ mixing)
    assert found["eigenvalues"] == pytest.approx(truth, abs=0.02)


def test_noise_in_many_dimensions_is_not_mistaken_for_structure():
    torch.manual_seed(0)
    fitting, held_out = torch.randn(2, 200, 2, 100)
    found = learned_spectrum(fitting, held_out)["eigenvalues"]
    assert found[1] < 0.3 and found[-1] == 0
    assert learned_spectrum(fitting, fitting)["eigenvalues"][1] > 0.7


def test_collapsed_outputs_leave_only_the_constant():
    found = learned_spectrum(torch.ones(5, 2, 3), torch.ones(5, 2, 3))
    assert found["eigenvalues"] == [1.0]
    assert eigengaps([1.0], classes=2) == {"eigengap": None, "class_eigengap": None}


def test_eigengaps_count_from_one():
    found = eigengaps([1, 0.9, 0.85, 0.5, 0.4, 0.3, 0.25, 0.1], classes=3)
    assert found == pytest.approx({"eigengap": 0.2, "class_eigengap": 0.35})


def test_conductance_disagreement_and_alpha(graph):
    torch.manual_seed(0)
    examples, views = sample(graph, 40_000)
    found = labelling_estimates(VIEW_LABELS[views], LABELS[examples], classes=4)
    exact = graph.probe_bound(LABELS, 3, VIEW_LABELS)
    conductance = graph.conductance(VIEW_LABELS).tolist()
    assert found["class_conductance"] == pytest.approx([*conductance, None], abs=0.01)
    assert found["disagreement"] == pytest.approx(exact.disagreement, abs=0.005)
    assert found["alpha"] == pytest.approx(exact.mislabelling, abs=0.005)


def test_alphas_interval_covers_it_although_views_of_an_image_err_together():
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        wrong = random.random((200, 8)) < random.beta(0.2, 0.8, (200, 1))
        found = labelling_estimates(wrong.astype(int), np.zeros(200, int), classes=2)
        covered.append(found["alpha_interval"][0] <= 0.2 <= found["alpha_interval"][1])
    assert 0.91 < np.mean(covered) < 0.99

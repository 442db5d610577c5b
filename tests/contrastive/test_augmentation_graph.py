import itertools

import numpy as np
import pytest
import scipy.linalg
import torch

from ksse.analysis.augmentation_graph import AugmentationGraph
from ksse.contrastive.losses import SpectralContrastiveLoss
from ksse.errors import InputError


def planted(seed, classes=3, examples=5, views=6, leak=0.02):
    """A graph whose examples mostly keep to their own class's views, and their labels."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), examples)
    own = labels[:, None] == np.repeat(np.arange(classes), views)
    kernel = random.gamma(0.7, size=own.shape) * np.where(own, 1, leak)
    prior = random.dirichlet(np.full(len(labels), 5))
    return AugmentationGraph(kernel / kernel.sum(1, keepdims=True), prior), labels


def subspace_angle(graph, features):
    rows = graph.degrees.sqrt()[:, None] * features.detach()
    return scipy.linalg.subspace_angles(rows, graph.spectrum[1][:, : rows.shape[1]]).max()


def test_weights_spectrum_and_conductance_of_a_graph_worked_by_hand():
    graph = AugmentationGraph([[0.5, 0.5, 0], [0, 0.5, 0.5]])
    assert (8 * graph.weights).tolist() == [[1, 1, 0], [1, 2, 1], [0, 1, 1]]
    assert graph.degrees.tolist() == [0.25, 0.5, 0.25]
    assert graph.spectrum[0].tolist() == pytest.approx([1, 0.5, 0])
    assert graph.conductance([7, 2, 2]).tolist() == pytest.approx([1 / 6, 1 / 2])
    assert graph.conductance([False, True, True]).tolist() == pytest.approx([1 / 2, 1 / 6])


@pytest.mark.parametrize("seed", range(5))
def test_lemma_3_1_row_scaling_and_mixing_leave_a_probe_its_predictions(seed):
    graph, labels = planted(seed, leak=0.3)
    features, probe = graph.optimal_features(5), graph.probe_bound(labels, 5).probe
    torch.manual_seed(seed)
    mixing = torch.randn(5, 5, dtype=torch.float64)
    changed = torch.randn(graph.size, 1).exp() * features @ mixing
    predictions = (features @ probe).argmax(1)
    assert torch.equal((changed @ torch.linalg.solve(mixing, probe)).argmax(1), predictions)
    assert not torch.equal((changed @ probe).argmax(1), predictions)


@pytest.mark.parametrize("seed", range(5))
def test_lemma_3_2_the_loss_is_matrix_factorisation_plus_a_constant(seed):
    graph, _ = planted(seed)
    torch.manual_seed(seed)
    features = torch.randn(graph.size, 1 + seed, dtype=torch.float64)
    rows, adjacency = graph.degrees.sqrt()[:, None] * features, graph.normalised_adjacency
    torch.testing.assert_close(
        graph.population_loss(features) + adjacency.square().sum(),
        (adjacency - rows @ rows.T).square().sum(),
    )


@pytest.mark.parametrize("dimension", [1, 3])
def test_the_batch_loss_is_unbiased_over_every_batch_of_two(dimension):
    graph, _ = planted(0, classes=2, examples=2, views=2, leak=0.3)
    features = torch.randn(4, dimension, dtype=torch.float64)
    loss, w = SpectralContrastiveLoss(), graph.weights
    expectation = sum(
        w[a, b] * w[c, d] * loss(features[[a, c]], features[[b, d]])
        for a, b, c, d in itertools.product(range(4), repeat=4)
    )
    torch.testing.assert_close(expectation, graph.population_loss(features))


@pytest.mark.parametrize("dimension", [2, 3, 5])
def test_exact_training_reaches_the_eckart_young_minimum_and_eigenspace(dimension):
    graph, _ = planted(1)
    torch.manual_seed(0)
    table = torch.randn(graph.size, dimension, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [table], 1, 2000, tolerance_grad=1e-10, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def evaluate():
        optimiser.zero_grad()
        loss = graph.population_loss(table)
        loss.backward()
        return loss

    optimiser.step(evaluate)
    minimum = -np.sum(scipy.linalg.svdvals(graph.normalised_adjacency)[:dimension] ** 2)
    assert graph.minimum_loss(dimension) == pytest.approx(minimum)
    assert graph.population_loss(graph.optimal_features(dimension)) == pytest.approx(minimum)
    assert evaluate().item() == pytest.approx(minimum, abs=1e-9)
    assert subspace_angle(graph, table) < 1e-4


def test_training_on_sampled_pairs_approaches_them_too():
    graph, _ = planted(1)
    torch.manual_seed(0)
    table = torch.randn(graph.size, 3, dtype=torch.float64, requires_grad=True)
    assert subspace_angle(graph, table) > 1
    for step in range(400):
        pairs = torch.multinomial(graph.weights.flatten(), 1024, replacement=True)
        loss = SpectralContrastiveLoss()(table[pairs // graph.size], table[pairs % graph.size])
        (gradient,) = torch.autograd.grad(loss, table)
        table.data -= 0.5 * (1 - step / 400) * gradient
    assert graph.population_loss(table).item() == pytest.approx(graph.minimum_loss(3), abs=2e-3)
    assert subspace_angle(graph, table) < 0.03


@pytest.mark.parametrize("seed", range(20))
def test_theorem_b_3(seed):
    graph, labels = planted(seed, leak=10 ** (-seed / 6))
    random = np.random.default_rng(seed)
    planted_labels = np.repeat(np.arange(3), 6)
    noisy_labels = np.where(random.random(18) < 0.2, random.integers(3, size=18), planted_labels)
    for dimension, view_labels in itertools.product([1, 2, 3, 6, 12], [None, noisy_labels]):
        found = graph.probe_bound(labels, dimension, view_labels)
        assert found.squared_error <= found.bound
        assert found.probe.norm() <= 1 / graph.spectrum[0][dimension - 1] + 1e-9
        assert found.vote_error <= 4 * found.squared_error


def test_each_term_of_the_bound_against_sums_over_examples_and_views():
    graph, labels = planted(3, leak=0.002)
    view_labels = np.repeat(np.arange(3), 6)
    found = graph.probe_bound(labels, 3, view_labels)
    example, view = np.indices(graph.kernel.shape).reshape(2, -1)
    mass = (graph.prior[example] * graph.kernel[example, view]).numpy()
    root = np.sqrt(mass)[:, None]
    design = root * graph.optimal_features(3).numpy()[view]
    probe, errors, *_ = np.linalg.lstsq(design, root * np.eye(3)[labels[example]])
    class_shares = graph.kernel.numpy() @ np.eye(3)[view_labels]
    np.testing.assert_allclose(found.probe, probe, atol=1e-9)
    assert found.squared_error == pytest.approx(errors.sum())
    assert found.mislabelling == pytest.approx(mass[labels[example] != view_labels[view]].sum())
    assert found.disagreement == pytest.approx(graph.prior.numpy() @ (1 - (class_shares**2).sum(1)))
    assert found.bound < 0.1, "the inequality should be tested where it says something"


def test_the_bound_is_void_with_more_components_than_dimensions():
    graph, labels = planted(0, leak=0)
    assert graph.probe_bound(labels, 2).bound == np.inf
    assert graph.probe_bound(labels, 3).bound == 0
    assert graph.probe_bound(labels, 3).squared_error == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("leak", [0, 0.02, 1])
def test_partition_bounds_enclose_exhaustive_search(leak, count):
    graph, _ = planted(count, views=2, leak=leak)
    w = graph.weights.numpy()
    sparsest = min(
        max(w[parts == i][:, parts != i].sum() / w[parts == i].sum() for i in range(count))
        for parts in map(np.array, itertools.product(range(count), repeat=graph.size))
        if len(set(parts)) == count
    )
    found = graph.sparsest_partition(count)
    assert found.lower <= sparsest <= found.upper + 1e-12
    assert len(found.parts.unique()) == count
    if count == 3 and leak < 1:
        assert found.upper == pytest.approx(sparsest)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: AugmentationGraph([[0.5, 0.6]]), "sum to 1"),
        (lambda: AugmentationGraph([[1.5, -0.5]]), "probabilities"),
        (lambda: AugmentationGraph([[1, 0]]), "never drawn"),
        (lambda: AugmentationGraph(np.eye(2), [1]), "entries"),
        (lambda: AugmentationGraph(np.full((1, 40_000), 1 / 40_000)), "at most"),
        (lambda: AugmentationGraph(np.eye(2)).sparsest_partition(3), "at most 2"),
        (lambda: AugmentationGraph(np.eye(2)).probe_bound([0], 1), "labels"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()

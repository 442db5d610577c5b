import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ksse
from ksse import GaussianAffinity, InputError, PaperAffinity, qc_graph, solve_channels
from ksse.devices import cuda_works
from ksse.solver.cpu.operator import NumbaOperator
from ksse.solver.operator import Batch, StoppingRule
from tests import truth
from tests.solver.problems import mixed_channels

GRAPH = qc_graph(101, 10)
FEATURES = mixed_channels(GRAPH.size)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(20, 90), st.integers(2, 9), st.integers(1, 3), st.integers(0, 99))
def test_any_small_problem_keeps_its_promises(side, column_weight, blocks, seed):
    graph = qc_graph(side * blocks, column_weight, seed, blocks)
    features = mixed_channels(graph.size, seed)
    truth.check_solution(solve_channels(features, graph, backend="numba"), features, graph)


def test_matches_scipy_at_a_realistic_size():
    graph = qc_graph(5003, 28)
    features = mixed_channels(graph.size)[:, 1:4]
    solution = solve_channels(features, graph)
    assert set(solution.status) == {"converged"}
    truth.check_solution(solution, features, graph)


def test_nearly_empty_channels_on_a_thin_graph_all_end_with_a_status():
    """Their lambda_min is flat and their states are localised, so the search can lose its way."""
    graph, rng = qc_graph(4000, 3), np.random.default_rng(2)
    features = np.maximum(rng.standard_normal((4000, 1500)) - rng.uniform(1, 3, 1500), 0)
    solution = solve_channels(features.astype(np.float32), graph)
    assert set(solution.status) == {"converged", "ill_conditioned"}


@pytest.mark.skipif(not cuda_works(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["auto", "torch", "numba"])
def test_features_on_a_real_gpu_give_results_there_and_the_same_bits(backend):
    features = torch.tensor(FEATURES).cuda()
    first, second = (solve_channels(features, GRAPH, backend=backend) for _ in range(2))
    assert first.embedding.is_cuda and torch.equal(first.embedding, second.embedding)
    truth.check_solution(first, FEATURES, GRAPH)


@pytest.fixture
def rounds(monkeypatch):
    """The result of each Lanczos round of the CPU operator."""
    calls, lanczos = [], NumbaOperator.lanczos

    def recorded(operator, batch, rows, beta, rule):
        calls.append(lanczos(operator, batch, rows, beta, rule))
        return calls[-1]

    monkeypatch.setattr(NumbaOperator, "lanczos", recorded)
    return calls


def test_one_build_of_rounded_weights_serves_weak_couplings(rounds):
    """Tied values give equal weights, whose rounding errors must not add up."""
    graph = qc_graph(9001, 48)
    features = mixed_channels(graph.size)[:, [0, 2, 3, 4]]
    solution = solve_channels(features, graph, backend="numba", max_rounds=1)
    assert (rounds[0].ratio != 1).all()
    truth.check_solution(solution, features, graph)


@pytest.mark.parametrize("understated", [1, 3])
@pytest.mark.parametrize("column_weight", [4, 12, 40])
def test_a_round_that_moves_beta_bounds_its_error(column_weight, understated):
    """Also if the weights outgrow the range that the batch announced for them."""
    graph = qc_graph(500, column_weight)
    features, edges = mixed_channels(graph.size), graph.edges().numpy()
    exact = solve_channels(features, graph, backend="numba")
    couplings = [truth.couplings(x, edges) for x in features.T]
    largest = np.abs(couplings).max(axis=1) / understated
    values, iterate = torch.tensor(features.T).contiguous(), exact.embedding.T.clone()
    batch = Batch(values, exact.mean.numpy(), exact.std.numpy(), largest, iterate, iterate.clone())
    beta, rule = 1.01 * exact.beta.numpy(), StoppingRule.of(5, residual=3e-3, may_move=True)
    found = NumbaOperator(graph, PaperAffinity()).lanczos(batch, np.arange(5), beta, rule)
    assert (found.ratio != 1).any()
    for row, coupling in enumerate(couplings):
        matrix, _ = truth.laplacian(edges, coupling, beta[row] * found.ratio[row], graph.size)
        v = (iterate[row] / batch.scale[row]).double().numpy()
        misfit = np.linalg.norm(matrix @ v - (1 - found.theta[row]) * v)
        assert misfit <= found.residual[row] + found.model_error[row] + 2e-6


def test_a_callers_precision_settings_change_nothing():
    plain = solve_channels(FEATURES, GRAPH)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(solve_channels(FEATURES, GRAPH).embedding, plain.embedding)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tight_tolerance_switches_to_float64():
    solution = solve_channels(FEATURES, GRAPH, tol=1e-10)
    assert solution.embedding.dtype == torch.float64 and set(solution.status) == {"converged"}
    truth.check_solution(solution, FEATURES, GRAPH, tol=1e-10)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float16),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: x.tolist(),
    ],
)
def test_any_array_gives_the_same_result_and_is_left_alone(convert):
    exact = FEATURES.astype(np.float16).astype(np.float32)
    original = exact.copy()
    found = solve_channels(convert(exact), GRAPH)
    np.testing.assert_array_equal(exact, original)
    torch.testing.assert_close(found.beta, solve_channels(exact, GRAPH).beta, atol=0, rtol=1e-4)


def test_a_single_column_is_left_alone():
    column = FEATURES[:, :1].copy()
    solve_channels(column, GRAPH)
    np.testing.assert_array_equal(column, FEATURES[:, :1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": FEATURES[1:]}, "100 rows.*101 nodes"),
        ({"features": FEATURES[:, 0]}, "shape"),
        ({"features": np.where(np.eye(101, 5, -7), np.nan, FEATURES)}, "NaN.*row 7, column 0"),
        ({"features": np.where(np.eye(101, 5), -np.inf, FEATURES)}, "infinite"),
        ({"features": FEATURES.astype(str)}, "real numbers"),
        ({"graph": GRAPH.edges()}, "ksse.Graph"),
        ({"tol": 0}, "tol"),
        ({"tol": 1e-8, "backend": "numba"}, "backend='torch'"),
        ({"backend": "gpu"}, "auto, cuda, numba, torch"),
        ({"beta": [0.1, 0.2]}, "beta"),
        ({"start": (0.1, FEATURES[:, :2])}, "start"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        solve_channels(**{"features": FEATURES, "graph": GRAPH, **change})


def test_auto_logs_its_choice(caplog):
    with caplog.at_level(logging.INFO, logger="ksse"):
        solution = solve_channels(FEATURES, GRAPH)
    assert solution.backend != "torch" and solution.backend in caplog.text


def test_the_solver_loads_no_framework():
    script = (
        "import sys, numpy, ksse;"
        "features = numpy.arange(60.0).reshape(30, 2);"
        "ksse.solve_channels(features, ksse.qc_graph(30, 4), backend='numba');"
        "sys.exit(any(name in sys.modules for name in ('hydra', 'lightning', 'wandb', 'cupy')))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def solve_on_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    for channels in (5, 1):
        found = solve_channels(FEATURES[:, :channels], GRAPH, backend="numba", distributed=True)
        torch.save((found.beta, found.embedding), directory / f"{rank}-{channels}.pt")
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(solve_on_rank, (tmp_path,), nprocs=2)
    for channels in (5, 1):
        alone = ksse.solve_channels(FEATURES[:, :channels], GRAPH, backend="numba")
        for rank in range(2):
            shared = torch.load(tmp_path / f"{rank}-{channels}.pt")
            torch.testing.assert_close(shared, (alone.beta, alone.embedding), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("affinity", "definition"),
    [
        (PaperAffinity(), {}),
        (GaussianAffinity(2, clip=3), {"similarity": lambda d: np.exp(-d * d / 8), "clip": 3}),
        (GaussianAffinity(2), {"similarity": lambda d: np.exp(-d * d / 8)}),
    ],
)
def test_rounded_weights_and_a_moved_beta_keep_the_tolerance(monkeypatch, affinity, definition):
    """The graph is large enough for wide packets and several sweeps, and the tails are heavy."""
    graph, moves, lanczos = qc_graph(4500, 48), [], NumbaOperator.lanczos
    features = np.random.default_rng(0).gamma([0.3, 1, 9], size=(graph.size, 3)).astype(np.float32)
    features /= 3 * features.std(0)

    def watched(*arguments):
        found = lanczos(*arguments)
        moves.extend(found.ratio != 1)
        return found

    monkeypatch.setattr(NumbaOperator, "lanczos", watched)
    solution = solve_channels(features, graph, backend="numba", affinity=affinity)
    assert any(moves) and set(solution.status) == {"converged"}
    truth.check_solution(solution, features, graph, **definition)

import numpy as np
import pytest
import torch

from ksse import GaussianAffinity, InputError, PaperAffinity, qc_graph, solve_channels
from ksse.solver import extend_embedding
from tests.solver.problems import mixed_channels

GRAPH = qc_graph(120, 9)
# 21 channels leave a ragged last vector, and one of them is constant.
FEATURES = np.hstack([*(mixed_channels(120, seed) for seed in range(4)), np.ones((120, 1), "f")])


def extend(queries, affinity, backend, solution=None):
    solved = solution or solve_channels(FEATURES, GRAPH, affinity=affinity)
    joined = GRAPH.adjacency()[[0]].indices
    known = solved.embedding[joined], solved.beta, solved.mean, solved.std
    return extend_embedding(queries, FEATURES[joined], *known, affinity, backend)


@pytest.mark.parametrize("affinity", [PaperAffinity(), GaussianAffinity(width=2, clip=2)])
def test_a_node_of_the_graph_gets_its_own_embedding_back(affinity, backend):
    exact = solve_channels(FEATURES, GRAPH, tol=1e-9, affinity=affinity)
    found = extend(FEATURES[:1], affinity, backend, exact)
    torch.testing.assert_close(found[0], exact.embedding[0].float(), atol=1e-5, rtol=1e-5)


def test_rows_are_independent_finite_and_equal_across_back_ends(backend):
    queries = np.random.default_rng(0).standard_cauchy((150, 21)) ** 3
    together = extend(queries, PaperAffinity(), backend)
    alone = extend(queries[77:78], PaperAffinity(), backend)
    # Plain torch rounds the tail of a vector differently.
    torch.testing.assert_close(together[77:78], alone, rtol=0, atol=1e-6 * (backend == "torch"))
    torch.testing.assert_close(together, extend(queries, PaperAffinity(), "torch"))


def test_a_large_offset_in_float64_changes_nothing(backend):
    solved, x = solve_channels(FEATURES, GRAPH), FEATURES.astype(np.float64)
    known = solved.embedding[:18], solved.beta, solved.mean, solved.std, PaperAffinity(), backend
    shifted = extend_embedding(x[50:] + 1e8, x[:18] + 1e8, *known)
    torch.testing.assert_close(shifted, extend_embedding(x[50:], x[:18], *known))


def test_channels_must_match():
    with pytest.raises(InputError, match="same channels"):
        extend(FEATURES[:, :5], PaperAffinity(), "numba")

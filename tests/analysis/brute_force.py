"""Small graphs, and their properties by exhaustive search."""

import itertools

import networkx as nx
import numpy as np
from scipy import special

from ksse import Graph


def random_graph(size, edge_count, seed):
    return from_networkx(nx.gnm_random_graph(size, edge_count, seed=seed))


def from_networkx(graph):
    graph = nx.convert_node_labels_to_integers(graph)
    return Graph.from_edges(np.array(graph.edges), len(graph))


def to_networkx(graph):
    return nx.Graph(graph.edges().tolist())


def random_weights(graph, seed, mean=0.0, spread=0.6):
    return np.tanh(np.random.default_rng(seed).normal(mean, spread, graph.edge_count))


def cycles_of(graph, length):
    return [c for c in nx.simple_cycles(to_networkx(graph), length) if len(c) == length]


def cycle_products(graph, weights, length):
    matrix = graph.adjacency(weights).toarray()
    return np.array([matrix[c, np.roll(c, 1)].prod() for c in cycles_of(graph, length)])


def non_backtracking_matrix(edges, weights):
    arcs = [(i, j) for i, j in edges] + [(j, i) for i, j in edges]
    matrix = np.zeros((len(arcs), len(arcs)))
    for (row, (i, j)), (column, (k, m)) in itertools.product(enumerate(arcs), repeat=2):
        if j == k and m != i:
            matrix[row, column] = weights[column % len(edges)]
    return matrix


def radius(matrix):
    return np.abs(np.linalg.eigvals(matrix)).max()


def all_spins(size):
    return 1 - 2 * (np.arange(2**size)[:, None] >> np.arange(size) & 1)


def log_weights(graph, weights, spins):
    low, high = graph.edges().numpy().T
    return (spins[:, low] * spins[:, high]) @ np.arctanh(weights)


def exact_ising(graph, weights, field):
    """log Z and the magnetisations."""
    spins = all_spins(graph.size)
    exponent = log_weights(graph, weights, spins) + spins @ field
    return special.logsumexp(exponent), special.softmax(exponent) @ spins

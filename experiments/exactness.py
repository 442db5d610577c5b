"""The default solver against float64 SciPy, on real, mostly zero and tied channels.

    python -m experiments.exactness FILE.npz

The reference finds the first zero of lambda_min by Brent's method, with two eigenvalues from a
random start at each step, so it shares neither code nor starting point with the solver.
"""

import argparse
from pathlib import Path

import numpy as np

from experiments.verification import true_residuals
from experiments.workloads import node_values
from ksse import qc_graph, solve_channels
from ksse.estimators.embedding.settings import protocol_affinity
from tests import truth

SIZE = 1000


def kinds_of_channels(path: Path, count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    real = rng.permutation(np.load(path)["train_features"])[:SIZE].astype(np.float32)
    real = real[:, rng.choice(real.shape[1], count, replace=False)]
    real /= real.std(axis=0)
    sparse = np.maximum(real - np.quantile(real, 0.8, axis=0).astype(np.float32), 0)
    return {"real": real, "80% zeros": sparse, "tied": np.round(real)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("features", type=Path)
    parser.add_argument("--channels", type=int, default=30, help="of each kind")
    parser.add_argument("--protocol", choices=["paper", "default"], default="paper")
    arguments = parser.parse_args()
    affinity, definition = protocol_affinity(arguments.protocol), {}
    if arguments.protocol == "default":
        definition["clip"] = affinity.clip
        definition["similarity"] = lambda distance: np.exp(-((distance / affinity.width) ** 2) / 2)
    kinds = kinds_of_channels(arguments.features, arguments.channels)
    print("| column weight | channels | converged | ill-conditioned | beta's error | residual |")
    print("|---" * 6 + "|")
    for weight in (3, 8, 28, 48):
        graph = qc_graph(SIZE, weight)
        edges = graph.edges().numpy()
        for kind, columns in kinds.items():
            features = node_values(columns, arguments.protocol)
            solution = solve_channels(features, graph, affinity=affinity)
            good = np.array(solution.status) == "converged"
            x, beta = features[:, good], solution.beta.numpy()[good]
            couplings = (truth.couplings(column, edges, **definition) for column in x.T)
            exact = [truth.first_crossing(edges, each, SIZE) for each in couplings]
            vectors = solution.eigenvectors.numpy()[:, good]
            residuals = true_residuals(x, graph, beta, vectors, affinity)
            print(
                f"| {weight} | {kind} | {good.sum()} | {solution.status.count('ill_conditioned')} "
                f"| {np.abs(beta / exact - 1).max():.1e} | {residuals.max():.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""How well the last crossing recovers J0 / v^2 and the two groups of planted Gaussian models."""

import argparse
from collections import Counter

import numpy as np

from ksse import Graph, critical_point


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--degree", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    size = arguments.size
    for mean in (0, 0.2, 0.3, 0.5, 1, 1.5, 2, 3):
        statuses, betas, overlaps = Counter[str](), [], []
        for seed in range(arguments.seeds):
            rng = np.random.default_rng(seed)
            pairs = rng.integers(size, size=(size * arguments.degree // 2, 2))
            edges, groups = Graph.from_edges(pairs, size).edges().numpy(), rng.choice([-1, 1], size)
            couplings = rng.normal(mean, 1, len(edges)) * groups[edges].prod(axis=1)
            found = critical_point(edges, couplings, size, crossing="last")
            statuses[str(found.status)] += 1
            betas += [found.beta] if found.status == "converged" else []
            overlaps.append(abs(np.mean(np.sign(found.vector.numpy()) * groups)))
        low, middle, high = np.quantile(betas or [np.nan], [0, 0.5, 1])
        print(
            f"J0 = {mean}, v = 1: {dict(statuses)}, beta {middle:.3f} ({low:.3f} to {high:.3f}), "
            f"overlap {np.median(overlaps):.2f}"
        )


if __name__ == "__main__":
    main()

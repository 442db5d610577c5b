"""This checkout's CPU solver against another checkout's, in alternation on the same cores.

    python -m experiments.solver_baseline CHECKOUT --features FILE.npz --qc FILE.txt ...

A cold solve, and a warm one after a ninth of the rows have changed, as in a transductive block.
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.workloads import hardware, make_features, node_values, steady_clock, timed


class Shape(NamedTuple):
    graph: int | Path  # a column weight, minus a random graph's mean degree, or a graph file
    size: int
    channels: int
    relu: bool = False


SHAPES = (
    Shape(48, 45_000, 1792),
    *(Shape(8, 1000, 1792), Shape(48, 1000, 1792), Shape(8, 5000, 512), Shape(28, 5000, 384)),
    *(Shape(3, 5000, 128), Shape(16, 20_000, 192), Shape(8, 45_000, 96)),
    *(Shape(8, 200_000, 16), Shape(48, 200_000, 16)),
    *(Shape(8, 20_000, 128, relu=True), Shape(48, 20_000, 128, relu=True)),
    *(Shape(-16, 20_000, 64), Shape(-96, 20_000, 32)),
)


def _use(checkout: Path) -> None:
    sys.path.insert(0, str(checkout.resolve()))


@cache
def _solves(
    shape: Shape, source: Path | None, protocol: str, affinity: tuple
) -> dict[str, Callable[[], Any]]:
    import ksse  # only now, so that it comes from the worker's checkout

    if isinstance(shape.graph, Path):
        graph = ksse.read_qc(shape.graph)
    elif shape.graph > 0:
        graph = ksse.qc_graph(shape.size, shape.graph)
    else:
        edges = shape.size * -shape.graph // 2
        pairs = np.random.default_rng(0).integers(shape.size, size=(edges, 2))
        graph = ksse.Graph.from_edges(pairs, shape.size)
    features = make_features(graph.size, shape.channels, None if shape.relu else source, shape.relu)
    features = node_values(features, protocol)
    solve = partial(
        ksse.solve_channels, graph=graph, backend="numba", affinity=ksse.Affinity(*affinity)
    )
    fitted = solve(features)
    block, start = np.asfortranarray(features), fitted.embedding.numpy()
    thawed = len(features) // 9
    for rows in block, start:
        rows[:thawed] = rows[np.random.default_rng(0).permutation(thawed)]
    return {
        "cold": partial(solve, features),
        "warm": partial(solve, block, start=(fitted.beta, start)),
    }


def _seconds(kind: str, *problem: Any) -> float:
    return timed(_solves(*problem)[kind], clock=steady_clock)[0]


def main() -> None:
    # Not at the top, where each worker would import this checkout's package too.
    from ksse.estimators.embedding.settings import protocol_affinity

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--features", type=Path, help="draw channels like this file's")
    parser.add_argument("--qc", type=Path, nargs="*", default=[], help="graph files to add")
    parser.add_argument("--shapes", type=int, nargs="*", help="positions in the list of shapes")
    parser.add_argument("--share", type=float, default=1.0, help="of the channels, to save time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--protocol", choices=["paper", "default"], default="paper")
    arguments = parser.parse_args()
    affinity = astuple(protocol_affinity(arguments.protocol))
    shapes = [*SHAPES, *(Shape(path, 0, 384) for path in arguments.qc)]
    workers = [
        ProcessPoolExecutor(1, get_context("spawn"), _use, (checkout,))
        for checkout in (Path(__file__).parents[1], arguments.checkout)
    ]
    print(hardware())
    print(
        "| graph | N | D | ReLU | cold, s | faster by | warm, s | faster by |\n" + "|---" * 8 + "|"
    )
    for position in arguments.shapes or range(len(shapes)):
        shape = shapes[position]
        shape = shape._replace(channels=max(4, round(shape.channels * arguments.share)))
        cells = list(map(str, shape))
        for kind in "cold", "warm":
            task = _seconds, kind, shape, arguments.features, arguments.protocol, affinity
            runs = [[w.submit(*task).result() for w in workers] for _ in range(arguments.repeats)]
            ours, theirs = np.min(runs, axis=0)
            cells += f"{ours:.3f}", f"{theirs / ours:.2f}x"
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()

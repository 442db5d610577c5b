"""The CPU solver against its peers on the same cores, with every residual verified.

    python -m experiments.solver_speed headline --features FILE.npz
    python -m experiments.solver_speed shapes --features FILE.npz --qc FILE.txt ...
    python -m experiments.solver_speed scaling
    python -m experiments.solver_speed limit

Each prints a Markdown table. Peers solve a sample of the channels, and their time is scaled up.
"""

import argparse
import json
import resource
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from experiments import peers
from experiments.peer_timing import Recipe, bisection_recipe, newton_recipe, run_peer, tuned_arpack
from experiments.verification import true_residuals
from experiments.workloads import hardware, make_features, timed
from ksse import ChannelSolution, Graph, PaperAffinity, qc_graph, read_qc, solve_channels
from ksse.solver.cpu.edges import add_product
from ksse.solver.cpu.operator import NumbaOperator

TOL = 1e-4
Row = dict[str, object]


def solve_and_verify(
    features: np.ndarray, graph: Graph, repeats: int
) -> tuple[float, ChannelSolution, float]:
    solve_channels(features[:, :2], graph, TOL, "numba")  # loads the compiled kernels
    seconds, solution = timed(lambda: solve_channels(features, graph, TOL, "numba"), repeats)
    residuals = true_residuals(
        features, graph, solution.beta.numpy(), solution.eigenvectors.numpy()
    )
    worst = float(residuals[np.array(solution.status) == "converged"].max())
    if not worst <= TOL:
        raise SystemExit(f"a channel marked converged has residual {worst:.2g}")
    return seconds, solution, worst


def compare(
    recipe: Recipe, count: int, features: np.ndarray, graph: Graph, solution: ChannelSolution
) -> tuple[float, Row]:
    """The peer's time for all channels, and how far its answers can be trusted."""
    sample = np.linspace(0, features.shape[1] - 1, count).astype(int)
    found = run_peer(recipe, features[:, sample])
    residuals = true_residuals(features[:, sample], graph, found.beta, found.vectors)
    beta_gap = np.abs(found.beta / solution.beta.numpy()[sample] - 1).max()
    return found.seconds * features.shape[1], {
        "channels solved": count,
        "largest residual": f"{residuals.max():.1e}",
        "largest gap to ksse's beta": f"{beta_gap:.0e}",
    }


def headline(arguments: argparse.Namespace) -> Iterator[Row]:
    graph, features = qc_graph(45_000, 48), make_features(45_000, 1792, arguments.features)
    ours, solution, worst = solve_and_verify(features, graph, repeats=2)
    yield {
        "solver": "ksse",
        "seconds": f"{ours:.2f}",
        "ksse is faster by": "",
        "channels solved": solution.status.count("converged"),
        "largest residual": f"{worst:.1e}",
        "largest gap to ksse's beta": "",
    }
    cores, csr = torch.get_num_threads(), peers.CsrProblem(graph)
    recipes = {}
    for layout, problem in (("CSR", csr), ("DIA", peers.DiagonalProblem(graph))):
        recipe, basis = tuned_arpack(problem, features[:, : 6 * cores])
        recipes[f"SciPy `eigsh`, {layout}, `ncv={basis}`"] = recipe, 64
    if find_spec("primme"):
        recipes["PRIMME, CSR"] = newton_recipe(csr, peers.primme), 16
    recipes["`torch.lobpcg`, CSR"] = newton_recipe(csr, peers.lobpcg), 4
    recipes["the paper's bisection"] = bisection_recipe(graph), 2
    for name, (recipe, per_core) in recipes.items():
        seconds, checks = compare(recipe, per_core * cores, features, graph, solution)
        ratio = f"{seconds / ours:.1f}x"
        yield {"solver": name, "seconds": f"{seconds:.0f}", "ksse is faster by": ratio, **checks}


def _shapes(arguments: argparse.Namespace) -> Iterator[tuple[str, Graph, int, bool]]:
    for size, weight, channels in (
        *((1000, 8, 1792), (1000, 48, 1792), (5000, 8, 2048), (5000, 28, 384)),
        *((20_000, 16, 768), (45_000, 8, 384), (200_000, 8, 384), (200_000, 48, 384)),
    ):
        yield f"column weight {weight}", qc_graph(size, weight), channels, False
    for weight in (8, 48):
        yield f"column weight {weight}, ReLU", qc_graph(20_000, weight), 512, True
    for path in arguments.qc:
        yield f"`{path.name}`", read_qc(path), 768, False
    for degree in (16, 96):
        pairs = np.random.default_rng(0).integers(20_000, size=(20_000 * degree // 2, 2))
        yield f"random, mean degree {degree}", Graph.from_edges(pairs, 20_000), 384, False


def shapes(arguments: argparse.Namespace) -> Iterator[Row]:
    cores = torch.get_num_threads()
    for name, graph, channels, relu in _shapes(arguments):
        source = None if relu else arguments.features
        features = make_features(graph.size, channels, source, relu, seed=1)
        repeats = 3 if graph.size * channels < 2e7 else 1
        ours, solution, worst = solve_and_verify(features, graph, repeats)
        count = cores * int(np.clip(3e7 / graph.edge_count, 6, 96))
        recipe, _ = tuned_arpack(peers.CsrProblem(graph), features[:, : max(cores, count // 6)])
        theirs, checks = compare(recipe, count, features, graph, solution)
        statuses = Counter(map(str, solution.status))
        yield {
            "graph": name,
            "N": f"{graph.size:,}",
            "D": f"{channels:,}",
            "ksse, s": f"{ours:.2f}",
            "SciPy, s": f"{theirs:.1f}",
            "ratio": f"{theirs / ours:.1f}x",
            "converged": statuses["converged"],
            "largest residual": f"{worst:.1e}",
            "SciPy's": checks["largest residual"],
        }


def _time_and_memory(size: int, weight: int, channels: int) -> Row:
    solve_channels(make_features(100, 2), qc_graph(100, 8), backend="numba")
    graph = qc_graph(size, weight)
    features = np.empty((size, channels), dtype=np.float32)
    for first in range(0, channels, 16):  # in pieces, so that the peak is the solver's
        features[:, first : first + 16] = make_features(size, 16, seed=first)
    seconds, _ = timed(lambda: solve_channels(features, graph, TOL, "numba"))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "N": f"{size:,}",
        "column weight": weight,
        "D": f"{channels:,}",
        "seconds": f"{seconds:.2f}",
        "ns an edge and channel": f"{1e9 * seconds / graph.edge_count / channels:.2f}",
        "input and results, GB": f"{3 * features.nbytes / 1e9:.2f}",
        "peak of the process, GB": f"{peak / 1e9:.2f}",
    }


def scaling(arguments: argparse.Namespace) -> Iterator[Row]:
    usual = 45_000, 48, 192
    for shape in (
        usual,
        (450_000, 48, 192),
        (45_000, 480, 192),
        (45_000, 48, 1792),
        (45_000, 48, 17_920),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            yield fresh.submit(_time_and_memory, *shape).result()


def limit(_: argparse.Namespace) -> Iterator[Row]:
    """One product against merely reading its weights, with every core doing the same."""
    operator, cores = NumbaOperator(qc_graph(45_000, 48), PaperAffinity()), torch.get_num_threads()

    def measure(thread: int, read_only: bool) -> float:
        _, packets, work = operator._context(thread)
        weights = work.rounded[: packets.lanes]
        weights[:] = 1
        product = partial(add_product, packets, weights, work.y, work.product)
        return float(
            np.median([timed(weights.max if read_only else product)[0] for _ in range(2000)])
        )

    for name, read_only in (("reading the weights", True), ("a product", False)):
        with ThreadPoolExecutor(cores) as pool:
            seconds = np.mean(list(pool.map(measure, range(cores), [read_only] * cores)))
        rate = 2 * operator.graph.edge_count / seconds
        yield {"work": name, "ms": f"{1e3 * seconds:.3f}", "GB/s a core": f"{rate / 1e9:.0f}"}


def main() -> None:
    studies = {study.__name__: study for study in (headline, shapes, scaling, limit)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--features", type=Path, help="draw channels like this file's")
    parser.add_argument("--qc", type=Path, nargs="*", default=[], help="graph files to add")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_args()
    print(hardware())
    rows: list[Row] = []
    for row in studies[arguments.study](arguments):
        if not rows:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
        rows.append(row)
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()

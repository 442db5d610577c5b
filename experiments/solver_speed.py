"""The CPU solver against its peers on the same cores, with every residual verified.

    python -m experiments.solver_speed headline --features FILE.npz
    python -m experiments.solver_speed shapes --features FILE.npz --qc FILE.txt ...
    python -m experiments.solver_speed scaling
    python -m experiments.solver_speed limit

Each prints a Markdown table. Peers solve a sample of the channels, and their time is scaled up.
"""

import argparse
import json
import math
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from experiments import peers
from experiments.peer_timing import Recipe, bisection_recipe, newton_recipe, run_peer, tuned_arpack
from experiments.verification import true_residuals
from experiments.workloads import hardware, make_features, node_values, steady_clock, timed
from ksse import Affinity, ChannelSolution, Graph, PaperAffinity, qc_graph, read_qc, solve_channels
from ksse.estimators.embedding.settings import protocol_affinity
from ksse.solver.cpu.edges import add_product
from ksse.solver.cpu.operator import NumbaOperator

TOL = 1e-4
Row = dict[str, object]


@dataclass(frozen=True)
class Workload:
    features: np.ndarray
    graph: Graph
    affinity: Affinity

    @classmethod
    def of(
        cls, graph: Graph, channels: int, arguments: argparse.Namespace, relu: bool = False
    ) -> Self:
        source = None if relu else arguments.features
        channels = max(torch.get_num_threads(), round(channels * arguments.share))
        features = make_features(graph.size, channels, source, relu)
        return cls(
            node_values(features, arguments.protocol), graph, protocol_affinity(arguments.protocol)
        )

    def residuals(self, columns: Any, beta: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return true_residuals(self.features[:, columns], self.graph, beta, vectors, self.affinity)

    def solve_and_verify(self, repeats: int) -> tuple[float, ChannelSolution, float]:
        solve = partial(solve_channels, tol=TOL, backend="numba", affinity=self.affinity)
        solve(self.features[:, :2], self.graph)  # loads the compiled kernels
        seconds, solution = timed(partial(solve, self.features, self.graph), repeats, steady_clock)
        residuals = self.residuals(
            slice(None), solution.beta.numpy(), solution.eigenvectors.numpy()
        )
        worst = float(residuals[np.array(solution.status) == "converged"].max())
        if not worst <= TOL:
            raise SystemExit(f"a channel marked converged has residual {worst:.2g}")
        return seconds, solution, worst

    def compare(self, recipe: Recipe, count: int, solution: ChannelSolution) -> tuple[float, Row]:
        """The peer's time for all channels, and how far its answers can be trusted."""
        channels = self.features.shape[1]
        sample = np.linspace(0, channels - 1, min(count, channels)).astype(int)
        found = run_peer(recipe, self.features[:, sample])
        beta_gap = np.abs(found.beta / solution.beta.numpy()[sample] - 1).max()
        return found.seconds * channels, {
            "channels solved": len(sample),
            "largest residual": f"{self.residuals(sample, found.beta, found.vectors).max():.1e}",
            "largest gap to ksse's beta": f"{beta_gap:.0e}",
        }


def headline(arguments: argparse.Namespace) -> Iterator[Row]:
    """Times are scaled up to 1,792 channels."""
    work = Workload.of(qc_graph(45_000, 48), 1792, arguments)
    graph, affinity, to_all = work.graph, work.affinity, 1792 / work.features.shape[1]
    ours, solution, worst = work.solve_and_verify(repeats=2)
    yield {
        "solver": "ksse",
        "seconds": f"{ours * to_all:.2f}",
        "ksse is faster by": "",
        "channels solved": solution.status.count("converged"),
        "largest residual": f"{worst:.1e}",
        "largest gap to ksse's beta": "",
    }
    cores, csr = torch.get_num_threads(), peers.CsrProblem(graph, affinity)
    recipes = {}
    for layout, problem in (("CSR", csr), ("DIA", peers.DiagonalProblem(graph, affinity))):
        recipe, basis = tuned_arpack(problem, work.features[:, : 6 * cores])
        recipes[f"SciPy `eigsh`, {layout}, `ncv={basis}`"] = recipe, 64
    if find_spec("primme"):
        recipes["PRIMME, CSR"] = newton_recipe(csr, peers.primme), 16
    recipes["`torch.lobpcg`, CSR"] = newton_recipe(csr, peers.lobpcg), 4
    recipes["the paper's bisection"] = bisection_recipe(graph, affinity), 2
    for name, (recipe, per_core) in recipes.items():
        count = cores * math.ceil(per_core * arguments.share)
        seconds, checks = work.compare(recipe, count, solution)
        times = {
            "seconds": f"{seconds * to_all:.0f}",
            "ksse is faster by": f"{seconds / ours:.1f}x",
        }
        yield {"solver": name, **times, **checks}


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
        work = Workload.of(graph, channels, arguments, relu)
        ours, solution, worst = work.solve_and_verify(3 if work.features.size < 2e7 else 1)
        count = cores * int(np.clip(3e7 * arguments.share / graph.edge_count, 3, 96))
        problem = peers.CsrProblem(graph, work.affinity)
        recipe, _ = tuned_arpack(problem, work.features[:, : max(cores, count // 6)])
        theirs, checks = work.compare(recipe, count, solution)
        yield {
            "graph": name,
            "N": f"{graph.size:,}",
            "D": f"{work.features.shape[1]:,}",
            "ksse, s": f"{ours:.3f}",
            "SciPy, s": f"{theirs:.2f}",
            "ratio": f"{theirs / ours:.1f}x",
            "converged": solution.status.count("converged"),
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
    for size, weight, channels in (
        *((45_000, 48, 192), (450_000, 48, 192), (45_000, 480, 192)),
        *((45_000, 48, 1792), (45_000, 48, 17_920)),
    ):
        channels = 16 * math.ceil(channels * arguments.share / 16)
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            yield fresh.submit(_time_and_memory, size, weight, channels).result()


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
    parser.add_argument("--protocol", choices=["paper", "default"], default="paper")
    parser.add_argument("--share", type=float, default=1.0, help="of the channels, to save time")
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

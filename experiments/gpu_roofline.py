"""An estimate, not a measurement: the least time an H100 needs for the compiled kernel.

    python -m experiments.gpu_roofline --cuobjdump PATH

It counts the instructions of the circulant loops in the sm_90 machine code, and the products that
the driver asks for at N = 45,000 and column weight 48. It needs no GPU.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from experiments.workloads import make_features
from ksse import Graph, PaperAffinity, qc_graph, solve_channels
from ksse.solver import torch_operator
from ksse.solver.cuda.runtime import kernel_source
from tests.solver.nvrtc import compile_kernels

# H100 SXM: 132 multiprocessors at 1.98 GHz. Each issues for 128 lanes a clock, and its L1 cache
# delivers 128 bytes a clock.
INSTRUCTIONS_PER_SECOND = L1_BYTES_PER_SECOND = 132 * 128 * 1.98e9
ENTRIES_PER_ITERATION, BYTES_PER_ENTRY = 4, 8
CHANNELS, SAMPLE = 1792, 12


def circulant_loops(cubin: Path, cuobjdump: Path, kernel: str) -> list[float]:
    """Instructions a matrix entry in each loop over diagonals, where couplings are weak."""
    listing = subprocess.check_output([cuobjdump, "-sass", "-fun", kernel, cubin], text=True)
    code = re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", listing)
    jumps = {
        line: int(jump[1], 16) // 16
        for line, text in enumerate(code)
        if (jump := re.search(r"BRA (0x\w+)", text))
    }
    loops = [(first, last) for last, first in jumps.items() if first <= last]
    costs = []
    for first, last in loops:
        innermost = not any(first <= other < last for _, other in loops)
        wraps = sum("VIADDMNMX.U32" in text for text in code[first:last])  # the mod of each entry
        if not innermost or wraps != ENTRIES_PER_ITERATION:
            continue
        shortest = {last: 1}
        for line in reversed(range(first, last)):
            always_jumps = code[line].startswith("BRA")
            following = {jumps.get(line), None if always_jumps else line + 1}
            shortest[line] = 1 + min(shortest[step] for step in following if step in shortest)
        costs.append(shortest[first] / ENTRIES_PER_ITERATION)
    return costs


def rounds_and_products(graph: Graph, source: Path | None) -> tuple[float, float]:
    """Their means a channel, from the torch operator made to stop as early as the kernel does."""
    counts: Counter[str] = Counter()
    lanczos = torch_operator._highest_ritz_vectors

    def counted(multiply: Callable[[torch.Tensor], torch.Tensor], *others: Any) -> Any:
        def product(vectors: torch.Tensor) -> torch.Tensor:
            counts["products"] += 1
            return multiply(vectors)

        counts["rounds"] += 1
        return lanczos(product, *others)

    with patch.multiple(torch_operator, _highest_ritz_vectors=counted, _STEPS_BETWEEN_CHECKS=1):
        features = make_features(graph.size, SAMPLE, source)
        solve_channels(features, graph, backend="torch", memory_budget=1)
    return counts["rounds"] / SAMPLE, counts["products"] / SAMPLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cuobjdump", type=Path, default="cuobjdump")
    parser.add_argument("--features", type=Path, help="draw channels like this file's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernels.cubin")
        cubin.write_bytes(compile_kernels(kernel_source(PaperAffinity().formula), "sm_90")[0])
        (moments,) = circulant_loops(cubin, arguments.cuobjdump, "edge_sums")
        opening, later = circulant_loops(cubin, arguments.cuobjdump, "lanczos")
    graph = qc_graph(45_000, 48)
    rounds, products = rounds_and_products(graph, arguments.features)
    entries = 2 * graph.edge_count * CHANNELS
    instructions = entries * (moments + rounds * opening + (products - rounds) * later)
    loaded = entries * (1 + products) * BYTES_PER_ENTRY
    print(f"instructions an entry: moments {moments}, a round's first pass {opening}, then {later}")
    print(f"a channel takes {rounds:.1f} rounds and {products:.1f} products")
    print(f"estimated floor from instruction issue: {instructions / INSTRUCTIONS_PER_SECOND:.3f} s")
    print(f"estimated floor from L1 bandwidth: {loaded / L1_BYTES_PER_SECOND:.3f} s")


if __name__ == "__main__":
    main()

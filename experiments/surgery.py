"""Time surgery at the paper's shape, and print its potential and certificates before and after."""

import argparse
import time

import numpy as np

from ksse import qc_graph
from ksse.analysis import Surgery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=45_000)
    parser.add_argument("--column-weight", type=int, default=48)
    parser.add_argument("--channels", type=int, default=1792)
    arguments = parser.parse_args()
    graph = qc_graph(arguments.size, arguments.column_weight)
    features = np.random.default_rng(0).standard_normal((graph.size, arguments.channels), "f4")

    start = time.perf_counter()
    _, record = Surgery()(graph, features)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s, {record['moves']} moves of {record['proposed']} proposed")
    print("potential terms:", ", ".join(record["potential_terms"]))
    for moment in ("before", "after"):
        found = record[moment]
        print(moment)
        for sample in ("potential", "held_out_potential"):
            print(f"  {sample}:", ", ".join(f"{term:.5g}" for term in found[sample]))
        print(f"  expansion: {found['graph']['expansion']:.4f}")
        print(f"  largest trapping-set radius: {found['trapping_sets']['largest_radius']:.3g}")
        for channel in found["channels"]:
            radius = (channel["minimum"] or {}).get("star_radius", float("nan"))
            print(f"  Dobrushin {channel['dobrushin_number']:.3f}, star radius {radius:.2g}")


if __name__ == "__main__":
    main()

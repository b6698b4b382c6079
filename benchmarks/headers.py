"""How a header's cost grows with the ranks: `python benchmarks/headers.py`.

With fewer cores than ranks, the ranks take turns, so the larger meshes look worse than they would on a cluster.
"""

import argparse
import statistics
import time

import fzero as fz
from fzero.runtime.backend.process_groups import header_tree
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank

ROUNDS = 300


def median_seconds(rank: Rank) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        rank.checker.barrier("a header")
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16], help="default: 2 4 8 16")
    print("| Ranks | Collectives in a header | ms a header |\n|--:|--:|--:|")
    for ranks in parser.parse_args().ranks:
        with fz.Mesh(data=ranks, device="cpu") as mesh:
            seconds = run(mesh, "the benchmark", median_seconds)
        print(f"| {ranks} | {max(0, 2 * len(header_tree(ranks)) - 1)} | {1000 * seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()

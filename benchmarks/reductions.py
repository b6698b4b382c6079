"""The time of a reduction of each leaf in `fz.tree_map`, against one `fz.global_norm` of the tree."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from tables import Target, parser_with, print_table, print_targets, ratios, seconds, with_quartiles

import fzero as fz

WARM_UP = 2
BASELINE, NORMS = "`fz.global_norm`", "`x.norm()`"


def calls_on(tree: Any) -> dict[str, Callable[[], Any]]:
    return {
        BASELINE: lambda: fz.global_norm(tree),
        NORMS: lambda: fz.tree_map(lambda x: x.norm(), tree),
        "`x.norm()`, and `fz.unshard`": lambda: fz.unshard(fz.tree_map(lambda x: x.norm(), tree)),
        "`x.norm().item()`": lambda: fz.tree_map(lambda x: x.norm().item(), tree),
        "`x / x.norm()`": lambda: fz.tree_map(lambda x: x / x.norm(), tree),
        "`(x - x.mean()) / x.std()`": lambda: fz.tree_map(lambda x: (x - x.mean()) / x.std(), tree),
        "`2 * x`": lambda: fz.tree_map(lambda x: 2 * x, tree),
    }


def collectives(mesh: fz.Mesh, call: Callable[[], Any]) -> int:
    with fz.trace(mesh) as trace:
        call()
    return sum(event.rank == 0 for event in trace.events)


def main() -> None:
    options = parser_with(__doc__, leaves=300, width=64, rounds=15).parse_args()
    with fz.Mesh(data=2, device="cpu") as mesh:
        tree = {f"w{index}": torch.randn(options.width, options.width) for index in range(options.leaves)}
        calls = calls_on(fz.shard(tree, fz.P("data"), mesh))
        rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(WARM_UP + options.rounds)]
        counts = {name: collectives(mesh, call) for name, call in calls.items()}
    laps = {name: [each[name] for each in rounds[WARM_UP:]] for name in calls}
    relative = {name: ratios(times, laps[BASELINE]) for name, times in laps.items()}
    print(f"{options.leaves} leaves of {options.width} by {options.width} on 2 cpu ranks, {options.rounds} rounds.")
    print_table(
        ["Call", "ms", "Time / global_norm (quartiles)", "Collectives"],
        [[n, f"{1000 * statistics.median(laps[n]):.0f}", with_quartiles(relative[n]), counts[n]] for n in calls],
    )
    print_targets([Target("Time: each leaf's norm / global_norm", statistics.median(relative[NORMS]), "at most", 3)])


if __name__ == "__main__":
    main()

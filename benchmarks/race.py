"""Race fzero against its peers on one GPT, taking turns step by step: `python benchmarks/race.py`.

All engines start from the same weights and see the same batches. A step's time is the slowest rank's, and ratios are
medians of the rounds' ratios. Bytes are those that the loopback interface counted, so keep it otherwise quiet.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import engines
import psutil
import torch
from engines import LIMIT, Workload
from launching import launched
from tables import parser_with, print_table, ratios, with_quartiles

import fzero as fz

WARM_UP = 3
ON_WORKERS, UNCHECKED = "fzero 3, local workers", "fzero 3, no headers"
PEERS = [LIMIT, "DDP", "FSDP2", "FSDP2, compiled", "DeepSpeed 1", "DeepSpeed 2", "DeepSpeed 3"]
OURS = [
    "fzero 1",
    "fzero 2",
    "fzero 3",
    "fzero 3, weights kept",
    "fzero 3, compiled",
    UNCHECKED,
    ON_WORKERS,
]


class Lap(NamedTuple):
    seconds: float
    loss: float
    sent: int  # bytes, by all ranks


class Race(dict[str, list[Lap]]):
    def times(self, name: str) -> list[float]:
        return [lap.seconds for lap in self[name][WARM_UP:]]

    def milliseconds(self, name: str) -> float:
        return 1000 * statistics.median(self.times(name))

    def speed(self, name: str, peer: str) -> float:
        return statistics.median(ratios(self.times(peer), self.times(name)))

    def sent(self, name: str) -> float:
        return statistics.median(lap.sent for lap in self[name][WARM_UP:])


def race(workload: Workload, names: Sequence[str], steps: int) -> Race:
    laps = Race({name: [] for name in names})
    with launched(workload.ranks) as ranks, contextlib.ExitStack() as stack:
        on_workers = _on_workers(workload, stack) if ON_WORKERS in names else None
        for name in names:
            if name != ON_WORKERS:
                ranks.each(engines.build_on_rank, name, workload)
        for turn in range(WARM_UP + steps):
            for name in [*names[turn % len(names) :], *names[: turn % len(names)]]:
                before = _bytes_sent()
                if on_workers and name == ON_WORKERS:
                    results = [on_workers(turn)]
                else:
                    results = ranks.each(engines.step_on_rank, name, workload, turn)
                seconds, losses = zip(*results, strict=True)
                laps[name].append(Lap(max(seconds), statistics.mean(losses), _bytes_sent() - before))
    _report(workload, laps)
    return laps


def _on_workers(workload: Workload, stack: contextlib.ExitStack) -> Callable[[int], tuple[float, float]]:
    """As in a notebook. The time includes sending the function and the batch, and getting the result back."""
    torch.set_num_threads(1)
    mesh = stack.enter_context(fz.Mesh(data=workload.ranks, device=workload.device))
    step = engines.build(ON_WORKERS, workload, mesh)

    def timed(turn: int) -> tuple[float, float]:
        batch, start = workload.batch(turn), time.perf_counter()
        loss = step(batch)
        return time.perf_counter() - start, loss

    return timed


def _bytes_sent() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return (counters.get("lo") or counters["lo0"]).bytes_sent


def _report(workload: Workload, laps: Race) -> None:
    print(f"{workload}. Torch {torch.__version__}, {len(next(iter(laps.values()))) - WARM_UP} rounds.")
    first = "FSDP2" if "FSDP2" in laps else next(iter(laps))
    print_table(
        ["Engine", "ms a step", f"Speed / {first} (quartiles)", "MB sent"],
        [
            (
                name,
                f"{laps.milliseconds(name):,.0f}",
                with_quartiles(ratios(laps.times(first), laps.times(name))),
                f"{laps.sent(name) / 1e6:.0f}",
            )
            for name in laps
        ],
    )
    if {"fzero 3", UNCHECKED} <= laps.keys():
        print(f"Time with headers / without: {with_quartiles(ratios(laps.times('fzero 3'), laps.times(UNCHECKED)))}")
    losses = torch.tensor([[lap.loss for lap in laps[name]] for name in laps if name != LIMIT], dtype=torch.float64)
    gap = (losses - losses[:1]).abs().max().item()
    print(f"The largest difference between the engines' losses at any step: {gap:.1e}\n", flush=True)
    if not gap <= workload.tolerance:
        sys.exit("The engines' losses differ, so their times cannot be compared.")


def main() -> None:
    parser = parser_with(__doc__, ranks=2, steps=20, layers=8, width=512, tokens=128)
    parser.add_argument("--engines", nargs="+", default=PEERS + OURS, help=f"default: {'; '.join(PEERS + OURS)}")
    given = parser.parse_args()
    if given.steps < 2:
        parser.error("--steps must be at least 2")
    race(Workload(given.layers, given.width, given.tokens, given.ranks), given.engines, given.steps)


if __name__ == "__main__":
    main()

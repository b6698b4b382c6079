"""How a step's time grows with the number of small leaves: `python benchmarks/leaves.py`.

Each leaf is a 16 by 16 matrix, and the loss uses each once. The two sizes take turns. The smaller takes more steps in a
turn, so that each pays its share of Python's occasional full garbage collections. Plain torch does not communicate.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import engines
import torch
import torch.distributed as dist
from launching import launched
from tables import parser_with, print_table, ratios, with_quartiles
from torch import Tensor

import fzero as fz

WIDTH, WARM_UP = 16, 1
PLAIN = "Plain torch"
NAMES = [PLAIN, "fzero 1", "fzero 2", "fzero 3"]


def _loss(weights: list[Tensor], rows: Tensor) -> Tensor:
    return torch.stack([rows @ weight for weight in weights]).square().mean()


def _engine(name: str, count: int) -> Callable[[], object]:
    weights, rows = [torch.randn(WIDTH, WIDTH) for _ in range(count)], torch.randn(4, WIDTH)
    if name == PLAIN:
        optimizer = torch.optim.AdamW([weight.requires_grad_() for weight in weights], engines.LR, fused=True)

        def plain_step() -> None:
            optimizer.zero_grad()
            _loss(weights, rows).backward()
            torch.nn.utils.clip_grad_norm_(weights, engines.CLIP)
            optimizer.step()

        return plain_step
    mesh, stage = engines.launched_mesh("cpu"), int(name.split()[1])
    trainer = fz.zero(_loss, fz.optim.adamw(engines.LR), mesh, stage=stage, clip_norm=engines.CLIP, donate=True)
    states = [trainer.init(weights)]
    return lambda: states.append(trainer.step(states.pop(), fz.local(rows))[0])


def _measure(name: str, counts: Sequence[int], rounds: int) -> tuple[list[list[float]], int]:
    """The times for each count, and the gathers and reduce-scatters in a step of the last."""
    engines.launched_mesh("cpu")
    steps, times = [_engine(name, count) for count in counts], [list[float]() for _ in counts]
    for _ in range(WARM_UP + rounds):
        for step, count, own in zip(steps, counts, times, strict=True):
            dist.barrier()
            start, repeats = time.perf_counter(), max(counts) // count
            for _ in range(repeats):
                step()
            own.append((time.perf_counter() - start) / repeats)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        steps[-1]()
    return [own[WARM_UP:] for own in times], exchange.call_count


def growth(few: int, many: int, rounds: int) -> dict[str, float]:
    """For each engine, the time a leaf among `many` over that among `few`."""
    rows, found = [], {}
    for name in NAMES:
        with launched(2) as ranks:
            (short, long), collectives = ranks.each(_measure, name, (few, many), rounds)[0]
        per_leaf = [ratio * few / many for ratio in ratios(long, short)]
        found[name] = statistics.median(per_leaf)
        medians = [f"{1000 * statistics.median(each):,.0f}" for each in (short, long)]
        rows.append((name, *medians, with_quartiles(per_leaf), collectives))
    print(f"Leaves of {WIDTH} by {WIDTH} on 2 cpu ranks, {rounds} rounds.")
    head = [f"ms, {few:,} leaves", f"ms, {many:,} leaves", "Growth in time a leaf (quartiles)", f"Exchanges, {many:,}"]
    print_table(["Engine", *head], rows)
    return found


if __name__ == "__main__":
    growth(**vars(parser_with(__doc__, few=2000, many=20000, rounds=6).parse_args()))

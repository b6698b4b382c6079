"""One rank's step of a 70B model on 1,024 ranks: `python benchmarks/scale.py`. It needs no memory and no peers.

The model is on the meta device, and the process group is torch's fake one, so nothing is computed or sent. What is left
is the host's time. Most meta kernels run in Python, so the unsharded passes on the meta device are the yardstick.
"""

import collections
import contextlib
import functools
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from engines import loss_of
from tables import parser_with, print_table, ratios, seconds, with_quartiles
from torch import Tensor

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.runtime.backend.process_groups import GroupMaker
from fzero.runtime.backend.recorder import HEADER, Recorder
from fzero.runtime.backend.transport import Transport
from fzero.runtime.backend.watchdog import Watchdog
from fzero.runtime.grid import Grid
from fzero.runtime.launch.rank_info import own_info
from fzero.runtime.mesh import mesh_of_worker
from fzero.runtime.rank import Rank
from fzero.tables import in_units

META, VOCABULARY, TOKENS, RANKS_A_HOST = torch.device("meta"), 32000, 4096, 8


class FakeGroups(GroupMaker):
    def _gloo_group(self, members: list[int]) -> Any:
        return dist.new_group(members)


@contextlib.contextmanager
def first_rank_of(grid: Grid) -> Iterator[Rank]:
    """Rank 0, whose peers always agree with it. It uses the collectives that it would on NCCL."""
    dist.init_process_group("fake", rank=0, world_size=grid.size())
    watch = Watchdog(0, grid.size(), mock.Mock(), timeout=600)
    transport = Transport(grid, 0, META, watch, FakeGroups(grid, 0, torch.device("cpu"), dist.HashStore(), 600))
    transport.native = True
    infos = [own_info(rank, grid.size(), 0, grid, META, "") for rank in range(grid.size())]
    rank = Rank(transport, infos, contextlib.ExitStack())
    rank.mesh = mesh_of_worker(rank)
    rank.mesh.process_count = grid.size()
    try:
        with (
            mock.patch.object(rank, "read", lambda values=(): [1.0] * len(values)),
            mock.patch("fzero.sharding.sharded.refuse"),  # a state that has no values
        ):
            yield rank
    finally:
        rank.close("the benchmark ended.")
        dist.destroy_process_group()


def measure(model: GPT, grid: Grid, steps: int, **options: Any) -> list[object]:
    """A row of the table."""
    rows = torch.zeros(1, TOKENS + 1, dtype=torch.int64, device=META)
    with first_rank_of(grid) as rank:
        params, apply = fz.functional(model)

        def loss_fn(params: Any, rows: Tensor) -> Tensor:
            return loss_of(functools.partial(apply, params), rows)

        trainer = fz.zero(loss_fn, fz.optim.adamw(), rank.mesh, precision="bf16", clip_norm=1.0, donate=True, **options)
        state = trainer.init(params)

        def step() -> None:
            nonlocal state
            state, _ = trainer.step(state, fz.local(rows))

        def unsharded() -> None:
            torch.autograd.grad(loss_of(model, rows), list(model.parameters()))

        step()
        ours, plain = zip(*((seconds(step), seconds(unsharded)) for _ in range(steps)), strict=True)
        rank.transport.recorder = recorder = Recorder(0)
        step()
        assert state.step == steps + 2, "An update was skipped."
    counts = collections.Counter(event.kind for event in recorder.events)
    sent = sum(event.bytes for event in recorder.events)
    times = f"{statistics.median(ours):.2f}", with_quartiles(ratios(ours, plain))
    return [*times, *(counts[kind] for kind in ("all_gather", "reduce_scatter", "all_reduce", HEADER)), in_units(sent)]


def main() -> None:
    given = parser_with(__doc__, ranks=1024, layers=87, width=8192, steps=5).parse_args()
    with META:
        model = GPT(VOCABULARY, TOKENS, given.width, given.layers, heads=max(1, given.width // 128))
    print(f"GPT of {sum(x.numel() for x in model.parameters()) / 1e9:.1f}B parameters, at stage 3 in bf16.")
    flat, hosts = {"data": given.ranks}, {"replica": given.ranks // RANKS_A_HOST, "data": RANKS_A_HOST}
    cases: list[tuple[dict[str, int], bool]] = [({"data": RANKS_A_HOST}, False), (flat, False), (hosts, True)]
    rows = [
        [f"{Grid.of(sizes)}{', hpZ' * hpz}", *measure(model, Grid.of(sizes), given.steps, hpz=hpz)]
        for sizes, hpz in cases
    ]
    head = ["Seconds", "/ unsharded passes", "Gathers", "Reduce-scatters", "All-reduces", "Headers", "Sent"]
    print_table(["A step of rank 0", *head], rows)


if __name__ == "__main__":
    main()

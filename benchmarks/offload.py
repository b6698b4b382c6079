"""Training with the whole state on disk, beside the same in memory: `python benchmarks/offload.py`. It needs Linux.

The model is born sharded and the state is donated. Each placement has processes of its own, and they take turns.
The peak is all that a rank had resident, with Python and torch. Few tokens leave little compute to hide
the transfers behind, so the slowdown is near its worst.
"""

import contextlib
import functools
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from engines import CLIP, LR, Workload, launched_mesh, loss_of
from launching import launched
from memory import status
from tables import Target, parser_with, print_table, print_targets, ratios, with_quartiles
from torch import Tensor

import fzero as fz

IN_MEMORY, ON_DISK = "In memory", "Both on disk"


def _build(workload: Workload, offload: fz.Offload) -> None:
    mesh = launched_mesh("cpu")
    params, apply = fz.functional(workload._replace(device="meta").model(), mesh, offload=offload)

    def loss_fn(params: Any, rows: Tensor) -> Tensor:
        return loss_of(functools.partial(apply, params), rows)

    trainer = fz.zero(loss_fn, fz.optim.adamw(LR), mesh, clip_norm=CLIP, donate=True, offload=offload)
    vars(mesh).update(trainer=trainer, state=trainer.init(params, donate=True))


def _step(rows: Tensor) -> tuple[float, float, int]:
    kept, start = vars(launched_mesh("cpu")), time.perf_counter()
    kept["state"], metrics = kept["trainer"].step(kept["state"], rows)
    return time.perf_counter() - start, metrics.loss, status("VmHWM")


def main() -> None:
    parser = parser_with(__doc__, ranks=2, layers=113, width=512, tokens=8, steps=6)
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure (default: %(default)s)")
    given = parser.parse_args()
    workload = Workload(given.layers, given.width, given.tokens, given.ranks)
    placements = {
        IN_MEMORY: fz.Offload(),
        "Optimizer on disk": fz.Offload(optimizer=given.folder),
        ON_DISK: fz.Offload(optimizer=given.folder, params=given.folder),
    }
    print(f"{workload}. Its weights and moments are {12 * workload.parameters() / 2**30:.2f} GiB.")
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(launched(workload.ranks)) for name in placements}
        for name, ranks in jobs.items():
            ranks.each(_build, workload, placements[name])
        batches = map(workload.batch, range(given.steps + 1))
        rounds = [{name: ranks.each(_step, rows) for name, ranks in jobs.items()} for rows in batches]
    seconds = {name: [max(result[0] for result in each[name]) for each in rounds[1:]] for name in placements}
    peaks = {name: max(result[2] for result in rounds[-1][name]) / 2**20 for name in placements}
    slowdowns = {name: with_quartiles(ratios(times, seconds[IN_MEMORY])) for name, times in seconds.items()}
    rows = [(x, f"{peaks[x]:,.0f}", f"{statistics.median(seconds[x]):.2f}", slowdowns[x]) for x in placements]
    print_table(["State", "Peak MiB a rank", "Seconds a step", "/ in memory"], rows)
    print_targets([Target("Peak with both on disk / 512 MiB", peaks[ON_DISK] / 512, "at most", 1)])
    losses = torch.tensor([[each[name][0][1] for name in placements] for each in rounds])
    if not losses.isclose(losses[:, :1], rtol=1e-6).all():
        sys.exit(f"The losses differ: {losses}")


if __name__ == "__main__":
    main()

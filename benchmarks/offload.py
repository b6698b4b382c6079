"""Training with the whole state on disk, beside the same in memory: `python benchmarks/offload.py`. It needs Linux.

The model is born sharded and the state is donated. Each placement has processes of its own, and they take turns.
The peak is all that a rank had resident, with Python and torch. Few tokens leave little compute to hide
the transfers behind, so the slowdown is near its worst.
"""

import contextlib
import statistics
import sys
import tempfile

import engines
import torch
from engines import Workload
from launching import launched
from memory import status
from tables import Target, parser_with, print_table, print_targets, ratios, with_quartiles

import fzero as fz

IN_MEMORY, ON_DISK = "In memory", "Both on disk"


def _build(name: str, workload: Workload, offload: fz.Offload) -> None:
    mesh = engines.launched_mesh(workload.device)
    engines.built[name] = engines.fzero(workload._replace(device="meta"), mesh, born_sharded=True, offload=offload)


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
            ranks.each(_build, name, workload, placements[name])
        rounds = [
            {name: ranks.each(engines.step_on_rank, name, workload, step) for name, ranks in jobs.items()}
            for step in range(given.steps + 1)
        ]
        peaks = {name: max(ranks.each(status, "VmHWM")) / 2**20 for name, ranks in jobs.items()}
    seconds = {name: [max(time for time, _ in each[name]) for each in rounds[1:]] for name in placements}
    slowdowns = {name: with_quartiles(ratios(times, seconds[IN_MEMORY])) for name, times in seconds.items()}
    rows = [(x, f"{peaks[x]:,.0f}", f"{statistics.median(seconds[x]):.2f}", slowdowns[x]) for x in placements]
    print_table(["State", "Peak MiB a rank", "Seconds a step", "/ in memory"], rows)
    print_targets([Target("Peak with both on disk / 512 MiB", peaks[ON_DISK] / 512, "at most", 1)])
    losses = torch.tensor([[each[name][0][1] for name in placements] for each in rounds])
    if not losses.isclose(losses[:, :1], rtol=1e-6).all():
        sys.exit(f"The losses differ: {losses}")


if __name__ == "__main__":
    main()

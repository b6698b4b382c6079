"""`trainer.plan` against the measured peak of a step: `python benchmarks/plans.py`. On CPUs it needs Linux.

The measure is the highest resident memory of any rank during two steps, less that of the idle rank. An earlier step
has loaded the code. Glibc is told to return freed tensors to the system. On a GPU it is the allocator's peak.
"""

import ctypes
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from families import FAMILIES, Job
from memory import status
from tables import Target, parser_with, print_table, print_targets

import fzero as fz

STEPS = 2


def cases(folder: str) -> dict[str, dict[str, Any]]:
    return {
        "stage 3": {},
        "stage 0, donated": {"stage": 0, "donate": True},
        "stage 1, 4 microbatches": {"stage": 1, "microbatches": 4, "donate": True},
        "stage 2, bf16": {"stage": 2, "precision": "bf16", "donate": True},
        "bf16, all kept": {"precision": "bf16", "microbatches": 2, "keep_gathered": math.inf},
        "remat": {"remat": True, "donate": True},
        "stage 2, half remat, host": {"stage": 2, "remat": 0.5, "offload": "cpu", "donate": True},
        "on disk": {"offload": fz.Offload(folder, folder), "donate": True},
    }


def _restart_peak() -> int:
    """This rank's memory, from which its peak now starts."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # or small tensors would take the place of an earlier run's, unseen
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def _peak() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else status("VmHWM")


def measured_peak(mesh: fz.Mesh, job: Job, options: dict[str, Any], *, warm_up: bool = True) -> int:
    def on_ranks(read: Any) -> torch.Tensor:
        return fz.unshard(fz.shard_map(lambda: torch.tensor([read()]), mesh, in_specs=(), out_specs=fz.P("data"))())

    trainer = fz.zero(job.loss_fn, fz.optim.adamw(), mesh, **options)
    if warm_up:
        trainer.step(trainer.init(job.params), job.batch)
    idle = on_ranks(_restart_peak)
    state = trainer.init(job.params)
    on_ranks(_restart_peak)
    for _ in range(STEPS):
        state = trainer.step(state, job.batch)[0]
    return int((on_ranks(_peak) - idle).max())


def main() -> None:
    parser = parser_with(__doc__, ranks=2, rows=8)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), help=f"default: {' '.join(FAMILIES)}")
    parser.add_argument("--cases", nargs="+", type=int, help="their numbers, from 0; default: all")
    given = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    rows, errors = [], []
    with tempfile.TemporaryDirectory() as folder, fz.Mesh(data=given.ranks) as mesh:
        chosen = {name: x for i, (name, x) in enumerate(cases(folder).items()) if not given.cases or i in given.cases}
        for family in given.families:
            job, cells = FAMILIES[family](given.rows * given.ranks), []
            for name, options in chosen.items():
                plan = fz.zero(job.loss_fn, fz.optim.adamw(), mesh, **options).plan(job.params, job.batch)
                peak = measured_peak(mesh, job, options)
                errors.append((plan.peak_bytes or 0) / peak - 1)
                cells.append(f"{peak / 1e6:.0f}, {errors[-1]:+.1%}")
                print(f"{family}, {name}: {cells[-1]}", file=sys.stderr)
            rows.append([family, *cells])
    print_table(["Measured MB, and the plan's error", *chosen], rows)
    print_targets([Target("Largest error of a plan, in %", 100 * max(map(abs, errors)), "at most", 10)])


if __name__ == "__main__":
    main()

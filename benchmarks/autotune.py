"""`fz.autotune` against a grid of options, at five budgets: `python benchmarks/autotune.py`. On CPUs it needs Linux.

Each point of the grid has its peak measured as in plans.py, and its time taken. The budgets are spread from the least
peak to the highest. At each, the choice then races the fastest points that fit, in interleaved rounds.
"""

import itertools
import math
import os
import statistics
import sys
from typing import Any

from families import Job, gpt
from plans import measured_peak
from tables import Target, parser_with, print_table, print_targets, ratios, seconds

import fzero as fz

BUDGETS, RIVALS = 5, 3
Options = dict[str, Any]


def grid() -> list[Options]:
    stages: list[Options] = [{"stage": stage} for stage in range(4)] + [{"stage": 3, "keep_gathered": math.inf}]
    points = itertools.product(stages, (1, 2, 4), (False, True))
    return [stage | {"microbatches": count, "remat": remat, "donate": True} for stage, count, remat in points]


def step_seconds(mesh: fz.Mesh, job: Job, options: Options) -> float:
    trainer = fz.zero(job.loss_fn, fz.optim.adamw(), mesh, **options)
    state = trainer.init(job.params)

    def step() -> None:
        nonlocal state
        state = trainer.step(state, job.batch)[0]

    step()
    return min(seconds(step) for _ in range(2))


def described(options: Options) -> str:
    kept = options.get("keep_gathered", 0)
    words = [
        f"stage {options['stage']}",
        f"{options['microbatches']} microbatches" * (options["microbatches"] > 1),
        f"remat {options['remat']:g}" * bool(options["remat"]),
        f"keeps {'all' if kept == math.inf else f'{kept / 1e6:.0f} MB'}" * bool(kept),
        "offload" * bool(options.get("offload")),
    ]
    return ", ".join(filter(None, words))


def main() -> None:
    given = parser_with(__doc__, ranks=2, rows=4, width=192, rounds=5).parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    job, rows, slowest, fullest = gpt(given.rows * given.ranks, given.width), [], 0.0, 0.0
    with fz.Mesh(data=given.ranks) as mesh:
        points = [(step_seconds(mesh, job, x), measured_peak(mesh, job, x, warm_up=False), x) for x in grid()]
        points.sort(key=lambda point: point[0])
        least, most = (1.05 * extreme(peak for _, peak, _ in points) for extreme in (min, max))
        for budget in (least * (most / least) ** (i / (BUDGETS - 1)) for i in range(BUDGETS)):
            chosen = fz.autotune(job.loss_fn, fz.optim.adamw(), mesh, job.params, job.batch, memory=budget, donate=True)
            rivals = [options for _, peak, options in points if peak <= budget][:RIVALS]
            rounds = [[step_seconds(mesh, job, x) for x in (chosen, *rivals)] for _ in range(given.rounds)]
            ours, *theirs = zip(*rounds, strict=True)
            against = [statistics.median(ratios(ours, times)) for times in theirs]
            peak, ratio = measured_peak(mesh, job, chosen), max(against)
            slowest, fullest = max(slowest, ratio), max(fullest, peak / budget)
            best = described(rivals[against.index(ratio)])
            rows.append([f"{budget / 1e6:.0f}", described(chosen), f"{peak / 1e6:.0f}", best, f"{ratio:.2f}"])
            print(chosen, rows[-1], sep="\n", file=sys.stderr)
    print_table(["Budget, MB", "Choice", "Its peak, MB", "Best of the grid", "Time: choice / best"], rows)
    print_targets([Target("Peak / budget", fullest, "at most", 1), Target("Time / best", slowest, "at most", 1.1)])


if __name__ == "__main__":
    main()

"""Each engine's peak memory, in processes of its own: `python benchmarks/memory.py`. It needs Linux.

The figure is the highest resident memory of a rank, from building the model to the end of the third step, less that
after the imports. Glibc is told to return freed tensors to the system, or the figure would depend on their order.
On a GPU the figure is the allocator's peak.
"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import engines
import torch
from engines import Workload
from launching import launched
from tables import parser_with, print_table

STEPS = 3
IDEAL = "Ideal"
NAMES = ["DDP", "FSDP2", "DeepSpeed 1", "DeepSpeed 2", "DeepSpeed 3", "fzero 1", "fzero 2", "fzero 3"]


def status(field: str) -> int:
    """The bytes in a line of this process's status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _peak_and_loss(name: str, workload: Workload) -> tuple[int, float]:
    engines.launched_mesh(workload.device)
    torch.optim.AdamW([torch.zeros(1)])  # this imports torch's compiler, as every engine's first step would
    if name.startswith("DeepSpeed"):
        engines.import_deepspeed(workload.device)
    imports = status("VmRSS")
    engines.build_on_rank(name, workload)
    losses = [engines.step_on_rank(name, workload, step)[1] for step in range(STEPS)]
    return torch.cuda.max_memory_allocated() if workload.device == "cuda" else status("VmHWM") - imports, losses[-1]


def peaks(workload: Workload, names: Sequence[str]) -> dict[str, float]:
    """MiB for each engine. The ideal is a rank's share of the weights, the gradients and the two moments."""
    found, losses = {IDEAL: 16 * workload.parameters() / workload.ranks / 2**20}, []
    for name in names:
        with launched(workload.ranks, {"MALLOC_MMAP_THRESHOLD_": "65536"}) as ranks:
            results = ranks.each(_peak_and_loss, name, workload)
        found[name] = max(peak for peak, _ in results) / 2**20
        losses.append(statistics.mean(loss for _, loss in results))
    print(f"{workload}.")
    rows = [(name, f"{peak:,.0f}", f"{peak / found[IDEAL]:.2f}") for name, peak in found.items()]
    print_table(["Engine", "Peak MiB a rank", "Peak / ideal"], rows)
    if not max(losses) - min(losses) <= workload.tolerance:
        sys.exit(f"The engines' losses differ, so their memory cannot be compared: {losses}")
    return found


def main() -> None:
    parser = parser_with(__doc__, ranks=2, layers=16, width=1024, tokens=32)
    parser.add_argument("--engines", nargs="+", default=NAMES, help=f"default: {'; '.join(NAMES)}")
    given = parser.parse_args()
    peaks(Workload(given.layers, given.width, given.tokens, given.ranks), given.engines)


if __name__ == "__main__":
    main()

"""A 5B GPT on one GPU with its state in host memory, beside DeepSpeed's offload: `python benchmarks/offload_gpu.py`.

It needs Linux, 128 GB of host memory, and a compiler for DeepSpeed's CPU optimizer. Two engines do not fit in that
together, so they run one after the other, and not in turns. DeepSpeed's master weights are in host memory with the
moments; fzero's are there only in its second row.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import engines
import torch
from engines import Step, Workload
from launching import launched
from memory import status
from tables import parser_with, print_table

import fzero as fz

WARM_UP = 2


def _fzero(workload: Workload, offload: fz.Offload) -> Step:
    return engines.fzero(workload, engines.launched_mesh(workload.device), offload=offload)


ENGINES: dict[str, Callable[[Workload], Step]] = {
    "DeepSpeed 2, optimizer offloaded": partial(engines.deepspeed_offloaded, stage=2),
    "DeepSpeed 3, both offloaded": partial(engines.deepspeed_offloaded, stage=3),
    "fzero, optimizer offloaded": partial(_fzero, offload=fz.Offload("cpu")),
    "fzero, both offloaded": partial(_fzero, offload=fz.Offload("cpu", "cpu")),
}


def _measure(name: str, workload: Workload, steps: int) -> tuple[float, float, float, list[float]]:
    """Seconds a step, the peak GiB on the GPU and on the host, and the losses."""
    engines.launched_mesh(workload.device)
    engines.built[name] = ENGINES[name](workload)
    if on_gpu := workload.device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # each engine starts from the whole model on the GPU
    times, losses = zip(*(engines.step_on_rank(name, workload, step) for step in range(WARM_UP + steps)), strict=True)
    device_peak = torch.cuda.max_memory_allocated() if on_gpu else 0
    return statistics.median(times[WARM_UP:]), device_peak / 2**30, status("VmHWM") / 2**30, list(losses)


def main() -> None:
    parser = parser_with(__doc__, layers=25, width=4096, tokens=2048, steps=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only shows that this runs")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("There is no GPU. To try it on the CPU: --device=cpu --layers=2 --width=64 --tokens=8")
    workload = Workload(given.layers, given.width, given.tokens, 1, given.device, bf16=True)
    results = {}
    for name in ENGINES:
        with launched(1, {"OMP_NUM_THREADS": str(torch.get_num_threads())}) as ranks:  # DeepSpeed updates on the CPU
            (results[name],) = ranks.each(_measure, name, workload, given.steps)
    fastest_peer = min(result[0] for name, result in results.items() if name.startswith("DeepSpeed"))
    print(f"{workload}.")
    print_table(
        ["Engine", "Seconds a step", "Speed / DeepSpeed's best", "Peak GiB on the GPU", "Peak GiB on the host"],
        [
            (name, f"{t:.2f}", f"{fastest_peer / t:.2f}", f"{a:.1f}", f"{b:.1f}")
            for name, (t, a, b, _) in results.items()
        ],
    )
    losses = torch.tensor([result[3] for result in results.values()])
    if not (losses - losses[0]).abs().max() <= workload.tolerance:
        sys.exit(f"The engines' losses differ, so they cannot be compared: {losses}")


if __name__ == "__main__":
    main()

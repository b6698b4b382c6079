"""The CUDA tests and the GPU benchmarks, beside their targets for an H100: `make gpu`. It needs 45 GB on each GPU.

A GPT of a billion parameters trains in bf16 on every visible GPU, with float32 master weights and gradients.
"""

import subprocess
import sys
from pathlib import Path

import memory
import race
import torch
import update
from engines import Workload
from tables import Target, parser_with, print_targets

ROOT = Path(__file__).parents[1]
EAGER, COMPILED = ["FSDP2", "fzero 3"], ["FSDP2, compiled", "fzero 3, compiled"]


def main() -> None:
    parser = parser_with(__doc__, layers=20, width=2048, tokens=4096, steps=20)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only shows that this runs")
    given = parser.parse_args()
    on_gpu, failed = given.device == "cuda", 0
    if on_gpu and not torch.cuda.is_available():
        parser.error("There is no GPU. To try it on the CPU: --device=cpu --layers=2 --width=64 --tokens=8")
    if on_gpu:
        tests = [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py", "tests/kernels"]
        failed = subprocess.run(tests, cwd=ROOT).returncode
    ranks = torch.cuda.device_count() if on_gpu else 2
    workload = Workload(given.layers, given.width, given.tokens, ranks, given.device, bf16=True)
    eager, compiled = (race.race(workload, pair, given.steps) for pair in (EAGER, COMPILED))
    peaks = memory.peaks(workload, EAGER)
    print_targets(
        [
            *update.targets(workload, given.steps),  # last, since this process then holds GPU memory
            Target("Speed: fzero 3 / FSDP2", eager.speed("fzero 3", "FSDP2"), "at least", 1),
            Target("Speed, both compiled", compiled.speed("fzero 3, compiled", "FSDP2, compiled"), "at least", 1),
            Target("Memory: fzero 3 / FSDP2", peaks["fzero 3"] / peaks["FSDP2"], "at most", 1),
        ]
    )
    sys.exit("The CUDA tests failed: see the top of this output." if failed else 0)


if __name__ == "__main__":
    main()

"""One clipped AdamW update of a GPT's leaves, against torch's fused one: `python benchmarks/update.py`.

The default GPT has 1.1 billion float32 parameters, and the run needs 45 GB of GPU memory. The engines take turns. Each
time runs from an idle device to an idle device, so it includes Python, and fzero's one read of the norm on the host.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from fzero.demo.gpt import GPT
from fzero.kernels import adamw, norms

LR, BETAS, EPS, WEIGHT_DECAY, MAX_NORM = 1e-3, (0.9, 0.95), 1e-8, 0.1, 1.0
# For each parameter. The norm reads 4; the update reads 16 and writes 12. A copy reads 4 and writes 4.
UPDATE_BYTES, COPY_BYTES = 4 + 28, 8
TARGET_SHARE = 0.85
WARM_UP = 2
COPY, OURS, THEIRS = "Copy", "fzero: norm, host read, update", "torch: clip_grad_norm_, AdamW(fused=True)"


def fzero_engine(params: list[Tensor], grads: list[Tensor]) -> Callable[[], None]:
    mus, nus = ([torch.zeros_like(param) for param in params] for _ in range(2))
    number = 0

    def step() -> None:
        nonlocal number
        number += 1
        norm = math.sqrt(norms.squared_norms(grads).sum().item())
        scale = min(1.0, MAX_NORM / (norm + 1e-6))
        adamw.update(params, grads, mus, nus, adamw.Step(number, LR, *BETAS, EPS, WEIGHT_DECAY, True, scale))

    return step


def torch_engine(params: list[Tensor], grads: list[Tensor]) -> Callable[[], None]:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = torch.optim.AdamW(params, LR, BETAS, EPS, WEIGHT_DECAY, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()

    return step


def timed(action: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start


def race(shapes: list[torch.Size], device: torch.device, rounds: int) -> tuple[dict[str, float], float]:
    """Each engine's median seconds, and the largest difference between their parameters."""
    torch.manual_seed(0)
    ours = [0.02 * torch.randn(shape, device=device) for shape in shapes]
    theirs, grads = [x.clone() for x in ours], [torch.empty_like(x) for x in ours]
    source, target = torch.randn(2, sum(x.numel() for x in ours), device=device)
    engines = {COPY: lambda: target.copy_(source), OURS: fzero_engine(ours, grads), THEIRS: torch_engine(theirs, grads)}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(WARM_UP + rounds):
        for name in sorted(engines, reverse=bool(turn % 2)):
            torch.manual_seed(1 + turn)
            for grad in grads:  # either engine may overwrite them. Their norm varies, so that clipping matters
                grad.normal_(std=1 + turn % 3)
            times[name].append(timed(engines[name], device))
    difference = torch.stack([(a - b).abs().max() for a, b in zip(ours, theirs, strict=True)]).max().item()
    return {name: statistics.median(seconds[WARM_UP:]) for name, seconds in times.items()}, difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda", help="default: cuda")
    for option, default in {"width": 2048, "layers": 18, "vocabulary": 50304, "rounds": 20}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("There is no GPU. To try it on the CPU: --device=cpu --width=64 --layers=2")
    with torch.device("meta"):
        shapes = [x.shape for x in GPT(arguments.vocabulary, 1024, arguments.width, arguments.layers, 1).parameters()]
    size = sum(shape.numel() for shape in shapes)
    seconds, difference = race(shapes, device, arguments.rounds)
    rates = {name: size * (COPY_BYTES if name == COPY else UPDATE_BYTES) / each for name, each in seconds.items()}

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{size:,} float32 parameters in {len(shapes)} leaves on {hardware}, medians of {arguments.rounds}.")
    print(f"Both updates are credited with {UPDATE_BYTES} bytes a parameter, and the copy with {COPY_BYTES}.\n")
    print("| | ms | GB/s | Share of the copy's bandwidth |\n|---|--:|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {1000 * seconds[name]:.2f} | {rate / 1e9:.1f} | {rate / rates[COPY]:.1%} |")
    print("\n| Target on an H100 | Here |\n|---|---|")
    for target, met in (
        (f"{TARGET_SHARE:.0%} of the copy's bandwidth", rates[OURS] >= TARGET_SHARE * rates[COPY]),
        ("Ahead of torch", seconds[OURS] < seconds[THEIRS]),
    ):
        print(f"| {target} | {'met' if met else 'missed'} |")
    print(f"\nThe largest difference between the two engines' parameters: {difference:.1e}")
    if not difference < LR / 100:
        raise SystemExit("The engines did not reach the same parameters.")


if __name__ == "__main__":
    main()

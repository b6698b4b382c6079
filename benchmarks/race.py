"""Race fzero against DDP and FSDP2 on one GPT, taking turns step by step: `python benchmarks/race.py`.

All engines start from the same weights and see the same batches, in fp32, with fused AdamW and clipping at 1.
A step's time is the slowest rank's, between barriers. Ratios are medians of the per-round ratios.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from launching import relaunch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from fzero.ranks.mesh import run

Step = Callable[[Tensor], float]  # from this rank's rows to a loss, whose mean over the ranks is the step's

LR, CLIP, VOCABULARY, WARM_UP = 3e-4, 1.0, 4096, 3
LOSS_TOLERANCE = 1e-4
UNCHECKED = "fzero stage 3, no headers"


def torch_step(model: nn.Module) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def step(rows: Tensor) -> float:
        loss = next_token_loss(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def ddp(model: GPT) -> Step:
    return torch_step(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True))


def fsdp2(model: GPT, device: torch.device) -> Step:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(model, mesh=mesh)  # by default the root stays gathered, which is its faster setting
    return torch_step(model)


def fzero(model: GPT, mesh: fz.Mesh, stage: int) -> Step:
    params, apply = fz.functional(model)

    def loss_fn(params: Any, rows: Tensor) -> Tensor:
        return next_token_loss(apply(params, rows[:, :-1]), rows[:, 1:])

    trainer = fz.zero(loss_fn, fz.optim.adamw(LR), mesh, stage=stage, clip_norm=CLIP, donate=True)
    state = trainer.init(params)

    def step(rows: Tensor) -> float:
        nonlocal state
        state, metrics = trainer.step(state, fz.local(rows))
        return metrics.loss

    return step


def without_headers(step: Step, mesh: fz.Mesh) -> Step:
    """`step` with each rank assuming that the others agree, as they do here. This shows what agreement costs."""
    transport = run(mesh, "the benchmark", lambda rank: rank.transport)

    def unchecked(rows: Tensor) -> float:
        with mock.patch.object(transport, "maximum_of_headers", lambda header: header):
            return step(rows)

    return unchecked


def timed(step: Step, rows: Tensor) -> tuple[float, float]:
    """The seconds and the loss of one step."""
    dist.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    loss = step(rows)
    if rows.is_cuda:
        torch.cuda.synchronize()
    seconds, losses = torch.tensor([time.perf_counter() - start]), torch.tensor([loss], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(losses)
    return seconds.item(), losses.item() / dist.get_world_size()


def race(arguments: argparse.Namespace) -> None:
    mesh = fz.Mesh(device=arguments.device)
    device = torch.device(arguments.device)
    torch.manual_seed(0)
    model = GPT(VOCABULARY, arguments.tokens, arguments.width, arguments.layers, heads=8).to(device)
    engines = {"DDP": ddp(copy.deepcopy(model)), "FSDP2": fsdp2(copy.deepcopy(model), device)}
    engines |= {f"fzero stage {stage}": fzero(model, mesh, stage) for stage in sorted({*arguments.stages, 3})}
    engines[UNCHECKED] = without_headers(fzero(model, mesh, 3), mesh)

    results: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    names = list(engines)
    for turn in range(WARM_UP + arguments.steps):
        batch = torch.randint(VOCABULARY, (mesh.size, arguments.tokens + 1))
        rows = batch[mesh.process_index, None].to(device)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(timed(engines[name], rows))

    if mesh.process_index == 0:
        count = sum(parameter.numel() for parameter in model.parameters())
        print(f"GPT of {count / 1e6:.1f}M parameters, {arguments.tokens} tokens a rank, {mesh.size} {device} ranks")
        print(f"torch {torch.__version__}, {arguments.steps} steps after {WARM_UP} to warm up\n")
        report(results)


def report(results: dict[str, list[tuple[float, float]]]) -> None:
    print("| Engine | ms a step | Speed / FSDP2 (quartiles) | Speed / DDP | Last loss |\n|---|--:|--:|--:|--:|")
    times = {name: [seconds for seconds, _ in steps[WARM_UP:]] for name, steps in results.items()}
    for name, own in times.items():
        over = {peer: [a / b for a, b in zip(times[peer], own, strict=True)] for peer in ("FSDP2", "DDP")}
        low, middle, high = statistics.quantiles(over["FSDP2"], n=4)
        print(
            f"| {name} | {1000 * statistics.median(own):.0f} | {middle:.2f} ({low:.2f} to {high:.2f}) "
            f"| {statistics.median(over['DDP']):.2f} | {results[name][-1][1]:.5f} |"
        )
    added = [100 * (a / b - 1) for a, b in zip(times["fzero stage 3"], times[UNCHECKED], strict=True)]
    low, middle, high = statistics.quantiles(added, n=4)
    print(f"\nAgreement adds {middle:.1f}% to a stage 3 step (quartiles {low:.1f} to {high:.1f})")
    losses = torch.tensor([[loss for _, loss in steps] for steps in results.values()], dtype=torch.float64)
    gap = (losses - losses[0]).abs().max().item()
    print(f"Largest difference from DDP's loss at any step: {gap:.1e}")
    if not gap <= LOSS_TOLERANCE:
        sys.exit("The engines' losses differ, so their times cannot be compared.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"ranks": 2, "steps": 20, "layers": 8, "width": 512, "tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3], help="default: 1 2 3; 3 always runs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    race(arguments) if "WORLD_SIZE" in os.environ else relaunch(arguments.ranks)


if __name__ == "__main__":
    main()

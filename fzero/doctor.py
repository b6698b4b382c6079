"""Check a job's set-up, and time each collective and kernel. Run it alone or under your launcher."""

import argparse
import contextlib
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import fzero as fz
import fzero.kernels.adamw as adamw
import fzero.kernels.copies as copies
import fzero.kernels.dispatch as dispatch
import fzero.kernels.norms as norms
import fzero.kernels.quantize as quantize
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.launch import mpi
from fzero.runtime.launch.env import read_launch
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank

Row = tuple[str, str]

ELEMENTS, ROUNDS = 2**18, 5
FAILED = "FAILED"
_VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"]
_VARIABLES += ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", *mpi.VARIABLES]


def own_rows() -> list[Row]:
    """The rows about this process, which are known even if the mesh cannot start."""
    names = [name for name in os.environ if name in _VARIABLES or name.startswith(("NCCL_", "GLOO_", "TORCH_NCCL_"))]
    gpus = torch.cuda.device_count()
    return [
        ("Versions", f"fzero {fz.__version__}, torch {torch.__version__}, Python {platform.python_version()}"),
        ("Platform", platform.platform()),
        ("GPUs", f"{gpus} visible" + (f", CUDA {torch.version.cuda}" if gpus else "")),
        ("Variables", " ".join(f"{name}={os.environ[name]}" for name in sorted(names)) or "none"),
    ]


def collectives(index: int, size: int) -> dict[str, tuple[Callable[[Tensor], Tensor], float]]:
    """Each collective, and the mean of its result when rank i passes a tensor full of i + 1."""
    total = size * (size + 1) / 2
    ring = [(source, (source + 1) % size) for source in range(size)]
    return {
        "all_gather": (lambda x: fz.all_gather(x, "data"), total / size),
        "reduce_scatter": (lambda x: fz.reduce_scatter(x, "data"), total),
        "psum": (lambda x: fz.psum(x, "data"), total),
        "pmean": (lambda x: fz.pmean(x, "data"), total / size),
        "broadcast": (lambda x: fz.broadcast(x, "data", source=size - 1), size),
        "all_to_all": (lambda x: fz.all_to_all(x, "data", split_dim=0, concat_dim=0), total / size),
        "ppermute": (lambda x: fz.ppermute(x, "data", ring), (index - 1) % size + 1),
    }


def kernels(x: Tensor) -> dict[str, Callable[[], bool]]:
    """For each kernel, a function that launches it on values like `x`, and says whether it matched its reference."""
    x = x * torch.linspace(-1, 1, len(x), device=x.device)

    def update() -> bool:
        step = adamw.Step(1, 0.1, 0.9, 0.99, 1e-8, 0.1, True, 0.5)
        ours, theirs = ([x.clone(), x.clone(), x.clone(), x.abs()] for _ in range(2))
        adamw.update([ours[0]], [ours[1]], [ours[2]], [ours[3]], step)
        adamw.reference(theirs[0], theirs[1], theirs[2], theirs[3], step)
        return torch.allclose(ours[0], theirs[0], atol=1e-4)

    def copy() -> bool:
        targets = [torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bfloat16)]
        copies.copy(targets, [x, x])
        return all(torch.equal(target, x.to(target.dtype)) for target in targets)

    def round_trip() -> bool:
        decoded = quantize.decode(quantize.encode(x[None], 8), len(x), 8, x.dtype)[0]
        return bool((decoded - x).abs().max() <= x.abs().max() / 127)

    def norm() -> bool:
        return torch.allclose(norms.squared_norms([x])[0], norms.reference(x))

    return {"adamw": update, "copies": copy, "norms": norm, "quantize": round_trip}


def examine(rank: Rank) -> list[Row]:
    """On each rank: check and time every collective and kernel, and return a row for each."""
    size = rank.grid.size()

    def timed(name: str, action: Callable[[], bool]) -> Row:
        right = action()
        seconds = []
        for _ in range(ROUNDS):
            rank.checker.barrier(f"a round of {name}")
            start = time.perf_counter()
            right &= action()
            seconds.append(time.perf_counter() - start)
        everyone = rank.checker.barrier(f"the times of {name}", (right, statistics.median(seconds)))
        if wrong := [peer for peer, (right, _) in enumerate(everyone) if not right]:
            return name, f"{FAILED}: wrong values on {name_ranks(wrong)}"
        return name, f"ok, {1000 * max(median for _, median in everyone):.2f} ms"

    def check(collective: Callable[[Tensor], Tensor], mean: float) -> Callable[[], bool]:
        return lambda: abs(rank.transport.read(collective(x).double().mean()) - mean) < 1e-3 * mean

    places = by_value({info.rank: f"{info.host} ({info.address}), {info.device} {info.gpu}" for info in rank.infos})
    rows = [("Start-up", f"ok, {rank.grid} on {'NCCL' if rank.device.type == 'cuda' else 'Gloo'}")]
    rows += [(name_ranks(ranks).capitalize(), place.strip()) for place, ranks in places.items()]
    rows.append(timed("header", lambda: len(rank.checker.barrier("a header")) == size))
    x = torch.full((-(-ELEMENTS // size) * size,), rank.index + 1.0, dtype=torch.float32, device=rank.device)
    rows += [timed(f"{name}, 1 MiB", check(*case)) for name, case in collectives(rank.index, size).items()]
    ways = rank.checker.barrier("its kernels", "Triton" if dispatch.uses_triton(rank.device) else "torch")
    return rows + [timed(f"{name} kernel ({', '.join(sorted(set(ways)))})", run) for name, run in kernels(x).items()]


def table(rows: list[Row]) -> str:
    """`rows` as a Markdown table."""
    lines = [(name if not i else "", line.strip()) for name, text in rows for i, line in enumerate(text.splitlines())]
    width = max(len(name) for name, _ in lines)
    header = [("Check", "Result"), ("-" * width, "-" * 6)]
    return "\n".join(f"| {name:{width}} | {text} |" for name, text in header + lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fzero.doctor", description=__doc__)
    parser.add_argument("--ranks", type=int, help="default: all launched processes, else all GPUs, else 2")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--timeout", type=float, default=60.0, help="in seconds (default: 60)")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    arguments = parser.parse_args()
    rows = own_rows()
    launch = None
    with contextlib.suppress(fz.Error):  # the mesh reports it
        launch = read_launch(os.environ)
    takes_all = launch is not None or (torch.cuda.device_count() and arguments.device != "cpu")
    ranks = arguments.ranks if arguments.ranks is not None or takes_all else 2
    try:
        axes = {} if ranks is None else {"data": ranks}
        with fz.Mesh(device=arguments.device, timeout=arguments.timeout, **axes) as mesh:
            rows += run(mesh, "fzero.doctor", examine)
        prints = mesh.process_index == 0
    except fz.Error as error:
        rows.append(("Mesh", f"{FAILED}: {error}"))
        prints = True  # rank 0 may be the one that is missing
    if prints:
        print(table(rows), flush=True)
    sys.exit(any(text.startswith(FAILED) for _, text in rows))


if __name__ == "__main__":
    main()

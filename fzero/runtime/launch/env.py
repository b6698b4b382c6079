"""What a launcher such as torchrun has set up, and which device a rank takes."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fzero.errors import MeshError, UsageError
from fzero.runtime.grid import Grid
from fzero.runtime.launch.mpi import with_mpi
from fzero.runtime.launch.slurm import with_slurm


class Launch(NamedTuple):
    """A process's place in a launched job."""

    rank: int
    world_size: int
    local_rank: int


def as_under_torchrun(environ: Mapping[str, str]) -> Mapping[str, str]:
    """`environ`, with torchrun's variables filled in from those of MPI or Slurm.

    MPI comes first: inside a Slurm job, its processes inherit the variables of its daemons' step.
    """
    return with_slurm(with_mpi(environ))


def read_launch(environ: Mapping[str, str]) -> Launch | None:
    """This process's place in a launched job, or None if it runs alone."""
    environ = as_under_torchrun(environ)
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in environ and "WORLD_SIZE" in environ:
        rank, world_size = _integer(environ, "RANK"), _integer(environ, "WORLD_SIZE")
    elif environ.get("WORLD_SIZE", "1") != "1" or environ.get("RANK", "0") != "0":
        # Each process of the job would otherwise train alone, on workers of its own.
        given, missing = ("RANK", "WORLD_SIZE") if "RANK" in environ else ("WORLD_SIZE", "RANK")
        raise MeshError(f"{given} is {environ[given]}, but {missing} is not set. Set both, or unset both.")
    else:
        return None
    if "LOCAL_RANK" in environ:
        return Launch(rank, world_size, _integer(environ, "LOCAL_RANK"))
    # A program that starts its own processes chooses their GPUs with set_device.
    return Launch(rank, world_size, torch.cuda.current_device() if torch.cuda.is_initialized() else rank)


def is_one_of_several() -> bool:
    """Whether this is one of several launched processes, and not a child of one, such as a data loader's."""
    if _is_fork_of_a_rank or torch.utils.data.get_worker_info() is not None:
        return False
    return (launch := read_launch(os.environ)) is not None and launch.world_size > 1


def _note_fork() -> None:
    global _is_fork_of_a_rank
    _is_fork_of_a_rank = dist.is_initialized()


_is_fork_of_a_rank = False
os.register_at_fork(after_in_child=_note_fork)


def require_rank(launch: Launch) -> None:
    """Raise unless the rank lies within the world size."""
    if not 0 <= launch.rank < launch.world_size:
        raise MeshError(
            f"RANK is {launch.rank} and WORLD_SIZE is {launch.world_size}. Set RANK from 0 to WORLD_SIZE - 1."
        )


def use_device(device: torch.device) -> None:
    """Make `device` the current CUDA device, if it is one. This holds for the calling thread only."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def read_master(environ: Mapping[str, str]) -> tuple[str, int]:
    """The address and port at which the processes of a launched job find one another."""
    environ = as_under_torchrun(environ)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environ.get(name)]:
        raise MeshError(
            f"RANK and WORLD_SIZE are set, but not {' or '.join(missing)}. "
            "Start the job with torchrun, or unset RANK and WORLD_SIZE to use local workers. On several hosts, mpirun "
            "needs rank 0's host and a free port, as in: mpirun env MASTER_ADDR=node0 MASTER_PORT=29500 python train.py"
        )
    port = _integer(environ, "MASTER_PORT")
    if not 0 < port < 2**16:
        raise MeshError(f"MASTER_PORT is {port}. Set it to a free port, from 1 to 65535.")
    return environ["MASTER_ADDR"], port


def _integer(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise MeshError(f"{name} is {environ[name]!r}. Set it to an integer, or unset it.") from None


def choose_device(requested: Any, local_rank: int, visible_gpus: int) -> torch.device:
    """The device of the rank that is number `local_rank` on its host."""
    default = "cuda" if visible_gpus else "cpu"
    try:
        device = torch.device(default if requested is None else requested)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f'device must be "cpu", "cuda" or None, not {requested!r}.')
    if device.type == "cpu":
        return torch.device("cpu")
    index = device.index
    if index is None:
        index = 0 if visible_gpus == 1 else local_rank  # a scheduler may show each rank only its own GPU
    if not 0 <= index < visible_gpus:
        raise MeshError(
            f"LOCAL_RANK {local_rank} needs GPU {index}, but {visible_gpus} are visible. "
            'Use fewer ranks a host, check CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        )
    return torch.device("cuda", index)


def plan_workers(sizes: Mapping[str, int], requested: Any, gpus: int, cores: int) -> tuple[Grid, list[torch.device]]:
    """The grid of local workers, and each one's device."""
    on_gpus = choose_device(requested, 0, gpus).type == "cuda"
    grid = Grid.of(sizes or {"data": gpus if on_gpus else cores})
    if on_gpus and grid.size() > gpus:
        raise MeshError(f'{grid} needs a GPU for each rank, and sees {gpus}. Use fewer ranks, or pass device="cpu".')
    return grid, [choose_device(requested, rank, gpus) for rank in range(grid.size())]

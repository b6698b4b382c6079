"""What a launcher such as torchrun has set up, and which device a rank takes."""

import atexit
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fzero.errors import MeshError, UsageError


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


def read_launch(environ: Mapping[str, str]) -> Launch | None:
    """This process's place in a launched job, or None if it runs alone."""
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in environ and "WORLD_SIZE" in environ:
        rank, world_size = _integer(environ, "RANK"), _integer(environ, "WORLD_SIZE")
    else:
        return None
    if not 0 <= rank < world_size:
        raise MeshError(f"RANK is {rank} and WORLD_SIZE is {world_size}. Set RANK from 0 to WORLD_SIZE - 1.")
    return Launch(rank, world_size, _integer(environ, "LOCAL_RANK") if "LOCAL_RANK" in environ else rank)


def _integer(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise MeshError(f"{name} is {environ[name]!r}. Set it to an integer, or unset it.") from None


def choose_device(requested: Any, local_rank: int, visible_gpus: int) -> torch.device:
    """The device of the rank that is number `local_rank` on its host."""
    try:
        device = torch.device(requested if requested is not None else "cuda" if visible_gpus else "cpu")
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f'device must be "cpu", "cuda" or None, not {requested!r}.')
    if device.type == "cpu":
        return torch.device("cpu")
    # A scheduler may show each rank only its own GPU.
    index = device.index if device.index is not None else 0 if visible_gpus == 1 else local_rank
    if index >= visible_gpus:
        raise MeshError(
            f"Local rank {local_rank} needs GPU {index}, but {visible_gpus} are visible. "
            'Use fewer ranks a host, check CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        )
    return torch.device("cuda", index)


def join_launch(device: torch.device, timeout: float) -> None:
    """Bring up torch's default process group, unless the program has. It then serves every mesh."""
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise MeshError(
            f"RANK and WORLD_SIZE are set, but this process could not join the job: {error}\n"
            "Check MASTER_ADDR and MASTER_PORT, or unset RANK and WORLD_SIZE to use local workers."
        ) from error
    atexit.register(_leave, os.getpid())


def _leave(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        dist.destroy_process_group()

"""What each process says about itself at start-up, and the conflicts for which a mesh is refused."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fzero import version
from fzero.runtime.grid import Grid, by_value, name_ranks


class RankInfo(NamedTuple):
    """What one process tells the others at the rendezvous."""

    rank: int
    world_size: int
    local_rank: int
    host: str
    pid: int
    mesh: str
    device: str
    torch: str
    fzero: str
    gpu: str = ""  # its UUID
    visible_gpus: str = ""  # CUDA_VISIBLE_DEVICES
    address: str = "127.0.0.1"  # by which the other processes reach this one
    port: int = 0  # of its failure detector
    gloo_on_loopback: bool = False
    problem: str = ""  # one that this process found by itself

    def __str__(self) -> str:
        return f"rank {self.rank} (host {self.host}, pid {self.pid})"


def own_info(rank: int, world_size: int, local_rank: int, grid: Grid, device: torch.device, address: str) -> RankInfo:
    """This process's `RankInfo`."""
    return RankInfo(
        *(rank, world_size, local_rank, socket.gethostname(), os.getpid(), str(grid), str(device)),
        torch=str(torch.__version__),
        fzero=version.__version__,
        gpu=str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "",
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES", "unset"),
        address=address,
        gloo_on_loopback="GLOO_SOCKET_IFNAME" not in os.environ and is_loopback(address_of_host()),
    )


def address_of_host() -> str:
    """The address that the host name resolves to. Gloo listens there unless it is told otherwise."""
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return "127.0.0.1"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def conflicts(infos: Sequence[RankInfo]) -> list[str]:
    """A line for each conflict, with its fix. `infos` may be those of only some processes."""
    lines = [f"{info}: {info.problem}" for info in infos if info.problem]
    for rank in dict.fromkeys(info.rank for info in infos):
        processes = [f"pid {c.pid} on {c.host}" for c in infos if c.rank == rank]
        if len(processes) > 1:
            lines.append(f"RANK is {rank} in {' and in '.join(processes)}. Give each process its own.")

    healthy = {info.rank: info for info in infos if not info.problem}
    must_match = {
        "WORLD_SIZE": ({c.rank: str(c.world_size) for c in infos}, "Start all processes as one job."),
        "The mesh": ({r: c.mesh for r, c in healthy.items()}, "Give every process the same axes."),
        "The device": (
            {r: c.device.split(":")[0] for r, c in healthy.items()},
            "Check CUDA_VISIBLE_DEVICES, or pass device=.",
        ),
        "torch": ({c.rank: c.torch.split("+")[0] for c in infos}, "Install one version on all hosts."),
        "fzero": ({c.rank: c.fzero for c in infos}, "Install one version on all hosts."),
    }
    hosts = {info.rank: info.host for info in infos}
    for name, (values, fix) in must_match.items():
        sides = by_value(values)
        if len(sides) > 1:
            described = (f"{value} on {_where(ranks, hosts)}" for value, ranks in sides.items())
            lines.append(f"{name} is {', but '.join(described)}. {fix}")

    for (host, gpu), ranks in by_value({r: (c.host, c.gpu) for r, c in healthy.items() if c.gpu}).items():
        if len(ranks) > 1:  # NCCL may hang
            described = (
                f"LOCAL_RANK={healthy[r].local_rank} with CUDA_VISIBLE_DEVICES={healthy[r].visible_gpus}" for r in ranks
            )
            lines.append(
                f"{name_ranks(ranks)} share GPU {gpu} on {host}: {'; '.join(described)}. "
                'Give each rank its own GPU, use fewer ranks, or pass device="cpu".'
            )
    # Containers on one machine have different names, and network namespaces different addresses.
    several_hosts = len({c.host for c in infos}) > 1 and len({c.address for c in infos}) > 1
    cut_off = [info.rank for info in infos if info.gloo_on_loopback]
    if several_hosts and cut_off:
        lines.append(
            f"The host name resolves to loopback on {_where(cut_off, hosts)}, where other hosts cannot reach it. "
            "Set GLOO_SOCKET_IFNAME to the network interface."
        )
    return lines


def _where(ranks: list[int], hosts: dict[int, str]) -> str:
    return f"{name_ranks(ranks)} ({', '.join(dict.fromkeys(hosts[rank] for rank in ranks))})"

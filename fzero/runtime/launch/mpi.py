"""The variables that mpirun and its relatives set, under the names that torchrun gives them."""

import os
import socket
from collections.abc import Mapping

import torch.distributed as dist

from fzero.runtime.launch.slurm import port_for

# Each launcher's names for the rank, the number of ranks, and the same two within a host.
_LAUNCHERS = [
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],  # Open MPI
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],  # MVAPICH
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],  # MPICH and Intel MPI
]
VARIABLES = [name for names in _LAUNCHERS for name in names]


def with_mpi(environ: Mapping[str, str]) -> Mapping[str, str]:
    """`environ`, with what it lacks filled in if this process is one of several that an MPI launcher started."""
    names = next((names for names in _LAUNCHERS if names[0] in environ and names[1] in environ), None)
    if names is None:
        return environ
    rank, size, local_rank, local_size = map(environ.get, names)
    ranks = str(dist.get_world_size()) if dist.is_initialized() else environ.get("WORLD_SIZE", size)
    if size == "1" or ranks != size:  # then each process is a launcher, or a job of its own
        return environ
    found = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank}
    if local_size == size:
        found |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port_for(_job_name(environ))}
    return {name: value for name, value in found.items() if value} | dict(environ)


def _job_name(environ: Mapping[str, str]) -> str:
    """A name that the processes of one job on one host share, and that another job does not."""
    if name := environ.get("PMIX_NAMESPACE"):
        return name
    # MPICH gives no name, but each process inherits a socket to the host's one daemon.
    try:
        with socket.socket(fileno=os.dup(int(environ["PMI_FD"]))) as link:
            return link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12).hex()
    except (KeyError, ValueError, OSError, AttributeError):
        return str(os.getppid())

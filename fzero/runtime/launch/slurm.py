"""The variables that Slurm's srun sets, under the names that torchrun gives them."""

import re
import zlib
from collections.abc import Mapping

import torch.distributed as dist

_PORTS = range(20000, 30000)  # below those that Linux hands to any socket


def with_slurm(environ: Mapping[str, str]) -> Mapping[str, str]:
    """`environ`, with what it lacks filled in if this process is one of several tasks of a job step.

    A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs once. Only srun sets a step's own counts.
    """
    tasks = environ.get("SLURM_STEP_NUM_TASKS", "1")
    ranks = str(dist.get_world_size()) if dist.is_initialized() else environ.get("WORLD_SIZE", tasks)
    if tasks == "1" or ranks != tasks:  # then each task is a launcher, or a job of its own
        return environ
    step = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    is_on_one_host = environ.get("SLURM_STEP_NUM_NODES") == "1"
    found = {
        "WORLD_SIZE": tasks,
        "RANK": environ.get("SLURM_PROCID"),
        "LOCAL_RANK": environ.get("SLURM_LOCALID"),
        "MASTER_ADDR": "127.0.0.1" if is_on_one_host else first_host(environ.get("SLURM_STEP_NODELIST", "")),
        "MASTER_PORT": port_for(step),
    }
    return {name: value for name, value in found.items() if value} | dict(environ)


def port_for(job: str) -> str:
    """A port derived from a name that the job's processes share, so that several jobs can share a host."""
    return str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])


def first_host(nodelist: str) -> str:
    """The first host of a Slurm node list, such as "rack[2-3]-gpu[08-11,15],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).partition(",")[0]

"""How much memory a rank uses."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fzero.runtime.rank import Rank


class MemoryStats(NamedTuple):
    """One rank's memory, in bytes: its tensors on a GPU, or else its whole process's resident memory."""

    present: int
    peak: int
    """The most since its process started. On a GPU, `torch.cuda.reset_peak_memory_stats` starts it again."""


def of_all_ranks(rank: Rank) -> list[MemoryStats]:
    hint = "All processes must call mesh.memory_stats(), not only process 0."
    return rank.checker.barrier("mesh.memory_stats", of_this_process(rank.device), hint=hint)


def of_this_process(device: torch.device) -> MemoryStats:
    if device.type == "cuda":
        return MemoryStats(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device))
    if sys.platform == "linux":
        kibibytes = dict(re.findall(rb"(Vm\w+):\s+(\d+)", Path("/proc/self/status").read_bytes()))
        return MemoryStats(1024 * int(kibibytes[b"VmRSS"]), 1024 * int(kibibytes[b"VmHWM"]))
    present = 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
    return MemoryStats(present, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)  # which macOS gives in bytes

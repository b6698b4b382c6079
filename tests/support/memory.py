"""Peak resident memory, as the kernel counts it."""

import re
from pathlib import Path

from tests.support.meshes import each_rank


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def _start(rank=None):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return _status("VmRSS")


def peak_growth(mesh, call):
    """How far above its present memory this process, and then each rank, goes during `call`."""
    before = [_start(), *each_rank(mesh, _start)]
    call()
    peaks = [_status("VmHWM"), *each_rank(mesh, lambda rank: _status("VmHWM"))]
    return [peak - start for start, peak in zip(before, peaks, strict=True)]

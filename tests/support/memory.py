"""Peak memory: resident, as the kernel counts it, or allocated by torch."""

import itertools
import re
import threading
import time
import weakref
from pathlib import Path

import torch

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


def allocated_peak(mesh, call):
    """The most bytes that torch's allocator has given out on any rank during `call`, as its profiler reports them."""

    def start(rank):
        changes, seen, thread = [], weakref.WeakSet(), threading.get_ident()

        def freed(size):
            if threading.get_ident() != thread:  # the profiler misses what Gloo's threads free
                changes.append((time.time_ns(), -size))

        def launch(collective, axes, *operands, real=rank.transport._launch, **options):
            for storage in (operand.untyped_storage() for operand in operands):
                if storage not in seen:
                    seen.add(storage), weakref.finalize(storage, freed, storage.nbytes())
            return real(collective, axes, *operands, **options)

        rank.transport._launch = launch
        rank.watching = torch.autograd.profiler.profile(profile_memory=True).__enter__(), changes

    def stop(rank):
        profiler, changes = vars(rank).pop("watching")
        profiler.__exit__(None, None, None)
        del rank.transport._launch
        changes += [(x.start_ns(), x.nbytes()) for x in profiler.kineto_results.events() if x.name() == "[memory]"]
        return max(itertools.accumulate(size for _, size in sorted(changes)))

    each_rank(mesh, start)
    try:
        call()
    finally:
        peaks = each_rank(mesh, stop)
    return max(peaks)

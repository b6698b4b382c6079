"""Gloo, made as unforgiving as NCCL.

A collective's output is garbage until `wait()`, its input must stay untouched until then, and asking whether it
is done is an error. No operand may be copy-on-write, or without memory. Every launch is logged, and every handle must
be waited on.
"""

import contextlib
import threading
from collections import deque
from types import SimpleNamespace

import torch
import torch.distributed as dist

from fzero.runtime.backend import process_groups, transport
from fzero.runtime.backend.cuda_monitor import Monitor


class Work:
    def __init__(self, launch, output, source, unwaited, await_data):
        self.output, self.source, self.unwaited = output, source, unwaited
        self.await_data, self.result = await_data, output.clone()
        self.work = launch(self.result, None if source is None else source.clone())
        self.output.view(torch.uint8).fill_(0xFF)  # NaN in every float dtype
        self.snapshots = [(x, x.clone()) for x in (output, source) if x is not None]
        unwaited.add(self)

    def wait(self):
        if self in self.unwaited:
            self.unwaited.remove(self)
            self.await_data(self.work)
            for tensor, snapshot in self.snapshots:
                assert torch.equal(tensor.view(torch.uint8), snapshot.view(torch.uint8)), "written while in flight"
            self.output.copy_(self.result)

    def is_completed(self):
        raise AssertionError("on NCCL, ranks would disagree on whether a collective is done")


class Group(list):
    """Collectives that were launched as one."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def wait(self):
        for work in self:
            work.wait()


def install(rank):
    rank.transport.native = True
    # On the rank, since a worker gets a module's globals from the program.
    rank.launches, rank.unwaited = launches, unwaited = [], set()
    settle = rank.transport.settle

    def settle_and_forget():
        settle()
        if rank.transport.needs_new_groups:  # what was launched on the old ones has been aborted
            launches.clear()
            unwaited.clear()

    rank.transport.settle = settle_and_forget

    def await_data(work):
        """As under NCCL's monitor, a rank that is stranded gets an error."""
        while not transport._ends_soon(work):
            if rank.transport.launches.is_stranded():
                raise dist.DistBackendError("NCCL communicator was aborted.")
        work.wait()

    def patch(name, has_source):
        real = getattr(dist, name)

        def strict(output, *args, group=None, **options):
            axes = next((axes for axes, own in rank.transport.groups.items() if own is group), None)
            if axes is None:
                return real(output, *args, group=group, **options)
            source, rest = (args[0], args[1:]) if has_source else (None, args)
            assert options["async_op"] and output.is_contiguous() and (source is None or source.is_contiguous())
            for operand in [output] if source is None else [output, source]:
                assert not torch._C._is_cow_tensor(operand), "NCCL would copy it on another stream"
                assert not operand._is_zerotensor(), "NCCL would read address 0"
            launches.append((name, tuple(rank.peers(axes))))

            def launch(result, copy):
                return real(result, *([copy] if has_source else []), *rest, group=group, **options)

            return Work(launch, output.view(-1), source, unwaited, await_data)

        setattr(dist, name, strict)
        return strict

    def patch_group(name, single):
        def strict(outputs, inputs, *, group, async_op):
            count = len(launches)
            works = [
                single(out.view(-1), source.view(-1), group=group, async_op=async_op)
                for out, source in zip(outputs, inputs, strict=True)
            ]
            del launches[count + 1 :]
            assert len({x.dtype for x in [*outputs, *inputs]}) == 1 and all(x.numel() for x in inputs)
            return Group(works)

        setattr(process_groups, name, strict)

    renamed = hasattr(dist, "all_gather_single")
    patch_group("all_gather_as_group", patch("all_gather_single" if renamed else "all_gather_into_tensor", True))
    patch_group("reduce_scatter_as_group", patch("reduce_scatter_single" if renamed else "reduce_scatter_tensor", True))
    patch("all_to_all_single", True)
    patch("all_reduce", False)
    patch("broadcast", False)
    patch("reduce", False)


def count_splits():
    """Give the default group a `device_id`, as DeepSpeed does. The list gains an entry for each ncclCommSplit."""
    splits = []
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    dist.distributed_c10d._get_split_source = lambda group: SimpleNamespace(perform_nocolor_split=splits.append)
    return splits


@contextlib.contextmanager
def waiting_on_a_gpu(rank):
    """An all-reduce that the peers never join: `wait()` returns at once, and `synchronize()` blocks until an abort."""
    aborted, groups, all_reduce = threading.Event(), rank.transport.groups, dist.all_reduce
    gpu = SimpleNamespace(synchronize=aborted.wait, answered_before_abort=None)

    def abort():
        if not aborted.is_set():
            gpu.answered_before_abort = rank.transport.watchdog._answered
        aborted.set()

    def launch(*args, group=None, **options):
        is_data = any(group is own for own in groups.values())
        return Launched() if is_data else all_reduce(*args, group=group, **options)

    rank.transport.native, groups.abort, dist.all_reduce = True, abort, launch
    with contextlib.closing(Monitor(rank.transport)) as monitor:
        monitor.mark = lambda: aborted.is_set
        yield gpu


class Launched:
    def wait(self):
        pass


def report(rank):
    """This rank's launches since the last report, and how many handles were never waited on."""
    log = getattr(rank, "launches", [])  # a mesh that is not strict has none
    launches = log.copy()
    log.clear()
    return launches, len(getattr(rank, "unwaited", ()))


def assert_one_order(reports):
    """Replay the ranks' logs as if each launch blocked until its whole group had made it."""
    assert not any(never_waited for _, never_waited in reports)
    logs = [deque(log) for log, _ in reports]
    while heads := {log[0] for log in logs if log}:
        ready = [head for head in heads if all(logs[peer] and logs[peer][0] == head for peer in head[1])]
        assert ready, f"NCCL would deadlock: the ranks are at {heads}"
        for peer in ready[0][1]:
            logs[peer].popleft()

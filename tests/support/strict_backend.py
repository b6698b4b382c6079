"""Gloo, made as unforgiving as NCCL.

A collective's output is garbage until `wait()`, its input must stay untouched until then, and asking whether it
is done is an error. Every launch is logged, and every handle must be waited on.
"""

from collections import deque

import torch
import torch.distributed as dist


class Work:
    def __init__(self, launch, output, source, unwaited):
        self.output, self.source, self.unwaited = output, source, unwaited
        self.result = output.clone()
        self.work = launch(self.result, None if source is None else source.clone())
        self.output.view(torch.uint8).fill_(0xFF)  # NaN in every float dtype
        self.snapshots = [(x, x.clone()) for x in (output, source) if x is not None]
        unwaited.add(self)

    def wait(self):
        if self in self.unwaited:
            self.unwaited.remove(self)
            self.work.wait()
            for tensor, snapshot in self.snapshots:
                assert torch.equal(tensor.view(torch.uint8), snapshot.view(torch.uint8)), "written while in flight"
            self.output.copy_(self.result)

    def is_completed(self):
        raise AssertionError("on NCCL, ranks would disagree on whether a collective is done")


def install(rank):
    rank.transport.native = True
    # On the rank, since a worker gets a module's globals from the program.
    rank.launches, rank.unwaited = launches, unwaited = [], set()
    members = {id(group): tuple(rank.peers(axes)) for axes, group in rank.transport.groups.items()}

    def patch(name, has_source):
        real = getattr(dist, name)

        def strict(output, *args, group=None, **options):
            if id(group) not in members:
                return real(output, *args, group=group, **options)
            source, rest = (args[0], args[1:]) if has_source else (None, args)
            assert options["async_op"] and output.is_contiguous() and (source is None or source.is_contiguous())
            launches.append((name, members[id(group)]))

            def launch(result, copy):
                return real(result, *([copy] if has_source else []), *rest, group=group, **options)

            return Work(launch, output.view(-1), source, unwaited)

        setattr(dist, name, strict)

    renamed = hasattr(dist, "all_gather_single")
    patch("all_gather_single" if renamed else "all_gather_into_tensor", True)
    patch("reduce_scatter_single" if renamed else "reduce_scatter_tensor", True)
    patch("all_to_all_single", True)
    patch("all_reduce", False)
    patch("broadcast", False)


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

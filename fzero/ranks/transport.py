"""Moving bytes over torch.distributed. Callers must have agreed first: nothing here checks that ranks match.

Note [NCCL]. Gloo hides these rules, so tests/ranks/test_nccl_rules.py checks them by other means.
- Every communicator is created at start-up, and all ranks launch collectives in one order.
- `wait()` only orders streams. Every handle is waited on, and nothing is decided by whether one is done.
- The watchdog kills the process at its timeout. It gets a longer one, and `read` polls an event instead.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.ranks.events import HEADER, Recorder, Waiting
from fzero.ranks.grid import Axes, Grid
from fzero.ranks.watch import Watch

T = TypeVar("T")

_WAIT_SLICE = timedelta(milliseconds=100)  # Ctrl-C and lost ranks are noticed between slices
_INSTANT = timedelta(milliseconds=1)
_BACKEND_MARGIN_SECONDS = 60.0
FAN_IN = 8
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Pending(Generic[T]):
    """A result that may be read only after `wait()`."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Transport:
    """One rank's communicators: one for each set of axes, and CPU ones for headers that span the mesh."""

    def __init__(self, grid: Grid, rank: int, device: torch.device, watch: Watch) -> None:
        self.grid, self.rank, self.device, self.watch = grid, rank, device, watch
        # Gloo's own gather and reduce-scatter are several times slower than pairwise exchanges.
        self.native = device.type == "cuda"
        self.recorder: Recorder | None = None
        self._in_flight: dict[Any, None] = {}
        self._places: dict[Axes, tuple[Any, int, int]] = {}
        # The watch must time out first: it can name the rank, and NCCL's watchdog would kill the process.
        patience = timedelta(seconds=watch.timeout + _BACKEND_MARGIN_SECONDS)

        def own_group(groups: list[list[int]], backend: str) -> Any:
            return dist.new_subgroups_by_enumeration(groups, timeout=patience, backend=backend)[0]

        tiers = [own_group(groups, "gloo") for groups in header_tree(grid.size())]
        self._tiers = [group for group in tiers if isinstance(group, dist.ProcessGroup)]
        self._at_top = bool(tiers) and isinstance(tiers[-1], dist.ProcessGroup)
        self._control = own_group([list(range(grid.size()))], "gloo") if len(tiers) > 1 else next(iter(tiers), None)
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._groups: dict[Axes, Any] = {axes: own_group(grid.groups(axes), backend) for axes in grid.subsets()}
        if device.type == "cuda":  # the program may be blocked on a kernel that waits for a lost rank
            watch.on_loss = self._abort_nccl

    def connect(self) -> None:
        """NCCL makes a communicator on first use: use each now, in one order."""
        for axes in self._groups:
            self.read(self.all_reduce(torch.zeros(1, device=self.device), axes).wait())

    def carrying(self, keys: Iterable[Any]) -> "Transport":
        """Tell any trace which leaves the next collective has."""
        if self.recorder is not None:
            self.recorder.keys = keys
        return self

    def name_leaves(self, name_of: Callable[[Any], str]) -> None:
        """Tell any trace which paths such keys stand for, in this call."""
        if self.recorder is not None:
            self.recorder.name_of = name_of

    def name_operands(self, names: Iterable[str]) -> None:
        """Tell any trace what all collectives have, until this is called with none."""
        if self.recorder is not None:
            self.recorder.operands = tuple(names)

    def note_gathered(self, tensors: Iterable[Tensor]) -> None:
        if self.recorder is not None:
            for tensor in tensors:
                self.recorder.hold(tensor)

    def all_gather(self, rows: Tensor, axes: Axes) -> Pending[Tensor]:
        """Fill the other ranks' rows of `rows`, in place. It has a row for each rank along `axes`."""
        group, me, count = self._place(axes)
        if count == 1 or rows.numel() == 0:
            return Pending(lambda: rows)
        raw, waiting = rows.view(torch.uint8), self._note("all_gather", axes, rows.nbytes * (count - 1) / count)
        if self.native:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            works = [gather(raw.view(-1), raw[me], group=group, async_op=True)]
        else:
            works = [self._shift(raw[me], raw[(me - by) % count], by, axes) for by in range(1, count)]
        return self._after(works, waiting, lambda: rows)

    def reduce_scatter(self, rows: Tensor, axes: Axes) -> Pending[Tensor]:
        """The sum over ranks of this rank's row, in new memory."""
        group, me, count = self._place(axes)
        if count == 1 or rows.numel() == 0:
            return Pending(rows[me].clone)
        waiting = self._note("reduce_scatter", axes, rows.nbytes * (count - 1) / count)
        if self.native:
            total = torch.empty_like(rows[me])
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return self._after([reduce(total, rows.view(-1), group=group, async_op=True)], waiting, lambda: total)
        parts = [torch.empty_like(rows[me]) for _ in range(1, count)]
        works = [self._shift(rows[(me + by) % count], part, by, axes) for by, part in enumerate(parts, 1)]

        def add_up() -> Tensor:
            for part in [*parts[1:], rows[me]]:
                parts[0].add_(part)
            return parts[0]

        return self._after(works, waiting, add_up)

    def all_reduce(self, tensor: Tensor, axes: Axes, operation: str = "sum") -> Pending[Tensor]:
        """Reduce a contiguous tensor in place."""
        group, _, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        waiting = self._note("all_reduce", axes, 2 * tensor.nbytes * (count - 1) / count)  # around a ring
        work = dist.all_reduce(tensor, _OPERATIONS[operation], group=group, async_op=True)
        return self._after([work], waiting, lambda: tensor)

    def broadcast(self, tensor: Tensor, axes: Axes, source: int) -> Pending[Tensor]:
        """Overwrite a contiguous tensor with that of the rank at `source` along `axes`."""
        group, me, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        waiting = self._note("broadcast", axes, tensor.nbytes * (count - 1) * (me == source))
        work = dist.broadcast(as_bytes(tensor), group=group, group_src=source, async_op=True)
        return self._after([work], waiting, lambda: tensor)

    def all_to_all(self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], axes: Axes) -> Pending[Tensor]:
        """Send consecutive runs of `flat` to each rank along `axes`, and join the runs that arrive."""
        group, me, count = self._place(axes)
        if count == 1:
            return Pending(flat.clone)
        arrived, width = flat.new_empty(sum(receiving)), flat.element_size()
        counts = [n * width for n in receiving], [n * width for n in sending]
        waiting = self._note("all_to_all", axes, (sum(sending) - sending[me]) * width)
        work = dist.all_to_all_single(as_bytes(arrived), as_bytes(flat), *counts, group=group, async_op=True)
        return self._after([work], waiting, lambda: arrived)

    def maximum_of_headers(self, header: list[int]) -> list[int]:
        tensor = torch.tensor(header, dtype=torch.int64, device="cpu")
        with self._note(HEADER, self.grid.names, tensor.nbytes * len(self._tiers))():
            for group in self._tiers:
                self._wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group, async_op=True))
            for group in reversed(self._tiers[:-1] if self._at_top else self._tiers):
                self._wait(dist.broadcast(tensor, group=group, group_src=0, async_op=True))
        return tensor.tolist()

    def gather_messages(self, message: bytes, longest: int) -> list[bytes]:
        """Every rank's message, padded with zeros to the longest."""
        mine = torch.frombuffer(bytearray(message.ljust(longest, b"\0")), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.grid.size())]
        with self._note(HEADER, self.grid.names, longest * (len(everyone) - 1))():
            self._wait(dist.all_gather(everyone, mine, group=self._control, async_op=True))
        return [row.numpy().tobytes() for row in everyone]

    def read(self, tensor: Tensor) -> Any:
        return self.to_host(tensor).tolist()

    def to_host(self, tensor: Tensor) -> Tensor:
        """`tensor.cpu()`, without blocking past the timeout on a collective that never ends."""
        if tensor.is_cuda:
            event = torch.cuda.Event()
            event.record()
            self.poll(event.query)
        return tensor.cpu()

    def poll(self, done: Callable[[], bool]) -> None:
        with self.watch.waiting():
            while not done():
                self.watch.check()
                time.sleep(0)

    def settle(self) -> None:
        """Wait for whatever was launched and then abandoned."""
        self._finish(list(self._in_flight))

    def abort(self) -> None:
        """End collectives that will never finish. `close` would wait for them."""
        if not dist.is_initialized():
            return
        self._abort_nccl()
        for group in self._all_groups():
            # Gloo's `abort` does nothing, but a receive that times out closes all of a group's connections.
            for peer in range(group.size()) if dist.get_backend(group) == "gloo" else ():
                if peer != group.rank():
                    with contextlib.suppress(RuntimeError):
                        dist.irecv(torch.empty(1, device="cpu"), group=group, group_src=peer).wait(_INSTANT)  # type: ignore[union-attr]

    def close(self) -> None:
        self._in_flight.clear()
        for group in self._all_groups():
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # already gone with the default
                dist.destroy_process_group(group)
        self._groups, self._places, self._tiers, self._control = {}, {}, [], None

    def _all_groups(self) -> list[Any]:
        groups = [*self._groups.values(), *self._tiers, self._control]
        return list({id(group): group for group in groups if group is not None}.values())

    def _abort_nccl(self) -> None:
        for group in list(self._groups.values()) if self.device.type == "cuda" else ():
            group.abort()

    def _place(self, axes: Axes) -> tuple[Any, int, int]:
        if axes not in self._places:
            active = self.grid.active(axes)
            self._places[axes] = self._groups.get(active), self.grid.index(self.rank, active), self.grid.size(active)
        return self._places[axes]

    def _shift(self, send: Tensor, receive: Tensor, by: int, axes: Axes) -> Any:
        """Send to the rank `by` places ahead, and receive from the one as far behind, with no copy."""
        group, me, count = self._place(axes)
        sending, receiving = [0] * count, [0] * count
        sending[(me + by) % count] = receiving[(me - by) % count] = send.numel()
        return dist.all_to_all_single(receive, send, receiving, sending, group=group, async_op=True)

    def _note(self, kind: str, axes: Axes, sent: float) -> Waiting:
        return contextlib.nullcontext if self.recorder is None else self.recorder.launch(kind, axes, sent)

    def _after(self, works: list[Any], waiting: Waiting, result: Callable[[], T]) -> Pending[T]:
        self._in_flight.update(dict.fromkeys(works))

        def finish() -> T:
            with waiting():
                self._finish(works)
            return result()

        return Pending(finish)

    def _finish(self, works: list[Any]) -> None:
        for work in works:
            self._in_flight.pop(work, None)
            self._wait(work, sliced=not self.native)

    def _wait(self, work: Any, sliced: bool = True) -> None:
        with self.watch.waiting():
            while sliced and not _ends_soon(work):
                self.watch.check()
            work.wait()


def _ends_soon(work: Any) -> bool:
    try:
        return bool(work.wait(_WAIT_SLICE))
    except RuntimeError:  # a real failure is raised again by the last wait
        return bool(work.is_completed())


def header_tree(size: int) -> list[list[list[int]]]:
    """Tiers of small groups, in which the first of each group belongs to the next tier too.

    Gloo reduces around a ring, so one group of all ranks would take a time in proportion to their number.
    """
    tiers, members = [], list(range(size))
    while len(members) > 1:
        tiers.append([members[start : start + FAN_IN] for start in range(0, len(members), FAN_IN)])
        members = members[::FAN_IN]
    return tiers


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype, though they know only some."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_memory(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes. `.numpy()` would mark its storage as foreign, and so end copy-on-write."""
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr() or 1)
    memory.owner = tensor
    return memoryview(memory).cast("B") if tensor.nbytes else memoryview(bytearray())

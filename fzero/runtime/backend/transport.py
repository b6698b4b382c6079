"""Moving bytes over torch.distributed. Nothing here checks that ranks match: collective_check.py does that first.

Note [NCCL]. Gloo hides these rules, so tests/runtime/test_nccl_rules.py checks them by other means.
- Every communicator is created at start-up, and all ranks launch collectives in one order.
- `wait()` only orders streams. Every handle is waited on, and nothing is decided by whether one is done.
- The watchdog kills the process at its timeout. It gets a longer one; `read` polls an event, and cuda_monitor.py covers
  the other places where the host blocks.
- A collective runs on a stream of its own, where nothing orders the copy that ends a copy-on-write.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.errors import is_out_of_memory
from fzero.runtime.backend import process_groups
from fzero.runtime.backend.launch_counts import Launches
from fzero.runtime.backend.process_groups import GroupMaker, header_tree, launch
from fzero.runtime.backend.recorder import HEADER, Recorder, Waiting
from fzero.runtime.backend.watchdog import Watchdog
from fzero.runtime.grid import Axes, Grid
from fzero.runtime.launch.env import use_device

T = TypeVar("T")

_WAIT_SLICE = timedelta(milliseconds=100)  # Ctrl-C and lost ranks are noticed between slices
_LARGE_MESSAGES_BYTES = 2**20  # as the results of `evaluate` can be
_NCCL_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64  # any other dtype is gathered as bytes
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Pending(Generic[T]):
    """The result of a collective that may still be running. `wait()` returns it."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @property
    def is_finished(self) -> bool:
        """Whether `wait` has returned. This does not ask the backend."""
        return self._finish is None

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Transport:
    """One rank's communicators: one for each set of axes, and CPU ones for headers that span the mesh."""

    def __init__(self, grid: Grid, rank: int, device: torch.device, watchdog: Watchdog, maker: GroupMaker) -> None:
        self.grid, self.rank, self.device, self.watchdog = grid, rank, device, watchdog
        # Gloo's own gather and reduce-scatter are several times slower than pairwise exchanges.
        self.native = device.type == "cuda"
        self.recorder: Recorder | None = None
        self.launches = Launches(grid, rank, watchdog)
        self.waits = 0  # how many waits for data have ended
        self.needs_new_groups = False  # see Note [Stranded ranks]
        self._in_flight: dict[Any, None] = {}
        self._places: dict[Axes, tuple[Axes, int, int]] = {}
        self._header_groups = maker.for_headers()
        self.groups = maker.for_data()
        self._maker = maker
        self._tiers = [tier for tier in self._header_groups if tier != "all"]
        self._at_top = len(self._tiers) == len(header_tree(grid.size()))

    def carrying(self, keys: Iterable[Any]) -> "Transport":
        """Tell the trace, if there is one, the keys of the leaves that the next collective carries."""
        if self.recorder is not None:
            self.recorder.keys = keys
        return self

    def name_leaves(self, name_of: Callable[[Any], str]) -> None:
        """Tell the trace, if there is one, how to turn a key given to `carrying` into a path, in this call."""
        if self.recorder is not None:
            self.recorder.name_of = name_of

    def name_operands(self, names: Iterable[str]) -> None:
        """Tell the trace, if there is one, what to name every collective, until this is called with no names."""
        if self.recorder is not None:
            self.recorder.operands = tuple(names)

    def note_gathered(self, tensors: Iterable[Tensor]) -> None:
        """Tell the trace, if there is one, to count these tensors as gathered memory."""
        if self.recorder is not None:
            for tensor in tensors:
                self.recorder.hold(tensor)

    def all_gather(self, buffers: Sequence[Tensor], own_parts: Sequence[Tensor], axes: Axes) -> Pending[None]:
        """Fill the other ranks' parts of each contiguous buffer, in place. On NCCL this is one launch.

        A buffer's dimension 0 is divided evenly among the ranks along `axes`. `own_parts` are views of this rank's.
        """
        _, me, count = self._place(axes)
        size = sum(buffer.nbytes for buffer in buffers)
        if count == 1 or size == 0:
            return Pending(lambda: None)
        waiting = self._note("all_gather", axes, size * (count - 1) / count)
        if self.native:
            if buffers[0].dtype not in _NCCL_FLOATS:
                buffers, own_parts = list(map(as_bytes, buffers)), list(map(as_bytes, own_parts))
            works = [self._launch(process_groups.all_gather_as_group, axes, buffers, own_parts)]
        else:
            works = []
            for buffer in buffers:
                parts = as_bytes(buffer).chunk(count)
                works += [self._shift(parts[me], parts[(me - by) % count], by, axes) for by in range(1, count)]
        return self._after(works, waiting, lambda: None)

    def reduce_scatter(self, buffers: Sequence[Tensor], axes: Axes) -> Pending[list[Tensor]]:
        """The sum over ranks of this rank's part of each contiguous buffer, in new memory. On NCCL this is one launch.

        A buffer's dimension 0 is divided evenly among the ranks along `axes`.
        """
        _, me, count = self._place(axes)
        if count == 1:
            return Pending(lambda: [buffer.clone() for buffer in buffers])
        totals = [x.new_empty((x.shape[0] // count, *x.shape[1:])) for x in buffers]
        if (size := sum(buffer.nbytes for buffer in buffers)) == 0:
            return Pending(lambda: totals)
        waiting = self._note("reduce_scatter", axes, size * (count - 1) / count)
        if self.native:
            work = self._launch(process_groups.reduce_scatter_as_group, axes, totals, buffers)
            return self._after([work], waiting, lambda: totals)

        works, addends = [], []
        for total, buffer in zip(totals, buffers, strict=True):
            parts = buffer.view(count, -1).unbind()
            arriving = [total.view(-1), *(torch.empty_like(parts[0]) for _ in range(2, count))]
            works += [self._shift(parts[(me + by) % count], part, by, axes) for by, part in enumerate(arriving, 1)]
            addends.append([*arriving, parts[me]])

        def add_up() -> list[Tensor]:
            for first, *others in addends:
                for other in others:
                    first.add_(other)
            return totals

        return self._after(works, waiting, add_up)

    def exchange(self, buffer: Tensor, axes: Axes) -> Pending[Sequence[Tensor]]:
        """This rank's part of every rank's contiguous buffer, as vectors in rank order.

        It sends what a reduce-scatter does, and leaves the sum to the caller.
        """
        _, me, count = self._place(axes)
        parts = buffer.view(count, buffer.numel() // count)
        if count == 1 or buffer.numel() == 0:
            return Pending(parts.unbind)
        waiting = self._note("all_to_all", axes, buffer.nbytes * (count - 1) / count)
        if self.native:
            arrived = torch.empty_like(parts)
            work = self._launch(dist.all_to_all_single, axes, as_bytes(arrived), as_bytes(buffer))
            return self._after([work], waiting, arrived.unbind)
        rows = [part if peer == me else torch.empty_like(part) for peer, part in enumerate(parts)]
        works = [self._shift(parts[(me + by) % count], rows[(me - by) % count], by, axes) for by in range(1, count)]
        return self._after(works, waiting, lambda: rows)

    def all_reduce(self, tensor: Tensor, axes: Axes, operation: str = "sum") -> Pending[Tensor]:
        """Reduce a contiguous tensor in place."""
        _, _, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        waiting = self._note("all_reduce", axes, 2 * tensor.nbytes * (count - 1) / count)  # around a ring
        work = self._launch(dist.all_reduce, axes, tensor, op=_OPERATIONS[operation])
        return self._after([work], waiting, lambda: tensor)

    def broadcast(self, tensor: Tensor, axes: Axes, source: int) -> Pending[Tensor]:
        """Overwrite a contiguous tensor with that of the rank at `source` along `axes`."""
        _, me, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        waiting = self._note("broadcast", axes, tensor.nbytes * (count - 1) * (me == source))
        work = self._launch(dist.broadcast, axes, as_bytes(tensor), group_src=source)
        return self._after([work], waiting, lambda: tensor)

    def reduce(self, tensor: Tensor, axes: Axes, target: int) -> Pending[Tensor]:
        """Sum a contiguous tensor in place, on the rank at `target` along `axes`. On the others it is used up."""
        _, me, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        waiting = self._note("reduce", axes, tensor.nbytes * (me != target))
        work = self._launch(dist.reduce, axes, tensor, group_dst=target)
        return self._after([work], waiting, lambda: tensor)

    def all_to_all(self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], axes: Axes) -> Pending[Tensor]:
        """Send consecutive runs of `flat` to each rank along `axes`, and join the runs that arrive."""
        _, me, count = self._place(axes)
        if count == 1:
            return Pending(flat.clone)
        arrived = flat.new_empty(sum(receiving))
        width = flat.element_size()
        sizes = _split_sizes([n * width for n in receiving], [n * width for n in sending])
        waiting = self._note("all_to_all", axes, (sum(sending) - sending[me]) * width)
        work = self._launch(dist.all_to_all_single, axes, as_bytes(arrived), as_bytes(flat), **sizes)
        return self._after([work], waiting, lambda: arrived)

    def maximum_of_headers(self, header: list[int]) -> list[int]:
        """The elementwise maximum of all ranks' headers: reduced up `header_tree`, and broadcast back down."""
        tensor = torch.tensor(header, dtype=torch.int64, device="cpu")
        groups = [self._header_groups[tier] for tier in self._tiers]
        self.watchdog.require_no_alarm()  # after an alarm, data may have been cut short
        with self._note(HEADER, self.grid.names, tensor.nbytes * len(groups))():
            for group in groups:
                self._run_on_host(dist.all_reduce, group, tensor, op=dist.ReduceOp.MAX)
            for group in reversed(groups[:-1] if self._at_top else groups):
                self._run_on_host(dist.broadcast, group, tensor, group_src=0)
        return tensor.tolist()

    def gather_messages(self, message: bytes, longest: int) -> list[memoryview] | None:
        """Every rank's message, padded with zeros to the longest. None on all ranks if one has no room for them."""
        is_large = longest * self.grid.size() > _LARGE_MESSAGES_BYTES
        rows = None
        with contextlib.suppress(MemoryError, RuntimeError) if is_large else contextlib.nullcontext():
            rows = torch.zeros(self.grid.size() + 1, longest, dtype=torch.uint8, device="cpu")
        if is_large and self.maximum_of_headers([rows is None]) != [False]:
            return None
        assert rows is not None
        mine, everyone = rows[-1], rows[:-1]
        host_memory(mine)[: len(message)] = message
        group = self._header_groups.get("all", self._header_groups[0])
        with self._note(HEADER, self.grid.names, longest * (len(everyone) - 1))():
            self._run_on_host(dist.all_gather, group, list(everyone), mine)
        return list(map(host_memory, everyone))

    def read(self, tensor: Tensor) -> Any:
        """`tensor.tolist()`, by way of `to_host`."""
        return self.to_host(tensor).tolist()

    def to_host(self, tensor: Tensor) -> Tensor:
        """`tensor.cpu()`, without blocking past the timeout on a collective that never ends."""
        if tensor.is_cuda:
            event = torch.cuda.Event()
            event.record()
            self.poll(event.query)
        return tensor.cpu()

    def poll(self, done: Callable[[], bool]) -> None:
        """Spin until `done()`. Raise if the watchdog gives up, or if this rank is stranded."""
        with self.watchdog.waiting():
            while not done():
                self.watchdog.check()
                self.launches.check()
                time.sleep(0)

    def settle(self) -> None:
        """Wait for whatever was launched and then abandoned, or abort it if it cannot finish."""
        if not self.needs_new_groups:
            self._finish(list(self._in_flight))
            return
        self.groups.abort()
        self._in_flight.clear()
        self.groups.close()

    def replace_groups(self) -> None:
        """Make new groups for data, after `settle` has aborted the old ones."""

        def make() -> Any:
            use_device(self.device)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # NCCL's buffers do not come from torch's allocator
            return self._maker.for_data()

        self.groups, self.needs_new_groups = self.watchdog.run_watched(make), False

    def abort(self) -> None:
        """End collectives that will never finish. `close` would wait for them."""
        self.groups.abort()
        self._header_groups.abort()

    def close(self) -> None:
        self._in_flight.clear()
        self.groups.close()
        self._header_groups.close()
        del self._maker  # and with it the store, whose port the next mesh may need

    def _place(self, axes: Axes) -> tuple[Axes, int, int]:
        """Those of `axes` that have several ranks, this rank's position along them, and their size."""
        if axes not in self._places:
            active = self.grid.active(axes)
            self._places[axes] = active, self.grid.index(self.rank, active), self.grid.size(active)
        return self._places[axes]

    def _shift(self, send: Tensor, receive: Tensor, by: int, axes: Axes) -> Any:
        """Send to the rank `by` places ahead, and receive from the one as far behind, with no copy."""
        _, me, count = self._place(axes)
        sending, receiving = [0] * count, [0] * count
        sending[(me + by) % count] = receiving[(me - by) % count] = send.numel()
        return self._launch(dist.all_to_all_single, axes, receive, send, **_split_sizes(receiving, sending))

    def _launch(
        self, collective: Callable[..., Any], axes: Axes, *operands: Tensor | Sequence[Tensor], **options: Any
    ) -> Any:
        active = self._place(axes)[0]
        for operand in operands:
            for tensor in [operand] if isinstance(operand, Tensor) else operand:
                tensor.data_ptr()  # ends any copy-on-write now, on this stream
        with self._using_the_backend():
            work = launch(collective, self.groups[active], *operands, **options)
        self._in_flight[work] = None
        self.launches.counts[active] += 1
        return work

    def _note(self, kind: str, axes: Axes, sent: float) -> Waiting:
        """Record a launch in the trace, if there is one, and return the context for its wait."""
        return contextlib.nullcontext if self.recorder is None else self.recorder.launch(kind, axes, sent)

    def _after(self, works: list[Any], waiting: Waiting, result: Callable[[], T]) -> Pending[T]:
        """A `Pending` that waits for `works`, and then returns `result()`."""

        def finish() -> T:
            with waiting():
                self._finish(works)
            return result()

        return Pending(finish)

    def _finish(self, works: list[Any]) -> None:
        for work in works:
            self._wait(work)
            self._in_flight.pop(work, None)

    def _wait(self, work: Any) -> None:
        with self._using_the_backend():
            while not self.native and not _ends_soon(work):
                self.watchdog.check()
                self.launches.check()
            work.wait()
        self.waits += 1

    def _run_on_host(self, collective: Callable[..., Any], group: Any, *operands: Any, **options: Any) -> None:
        """Run one collective of the check, on a CPU group, and wait for it."""
        with self.watchdog.waiting():
            work = launch(collective, group, *operands, **options)
            while not _ends_soon(work):
                self.watchdog.check()
                self.launches.announce()
            work.wait()

    @contextlib.contextmanager
    def _using_the_backend(self) -> Iterator[None]:
        """Wrap a launch or a wait for data, and tell a stranded rank or a lack of memory from other errors.

        The watchdog explains those others.
        """
        with self.watchdog.waiting():
            try:
                yield
            except RuntimeError as error:
                self.launches.check()  # the monitor aborts a stranded rank's communicators
                if is_out_of_memory(error):
                    self.launches.is_broken = True
                    raise MemoryError(str(error)) from error
                raise


def _split_sizes(receiving: list[int], sending: list[int]) -> dict[str, list[int]]:
    return {"output_split_sizes": receiving, "input_split_sizes": sending}


def _ends_soon(work: Any) -> bool:
    """Wait for `work` for one slice of time, and return whether it has ended."""
    try:
        return bool(work.wait(_WAIT_SLICE))
    except RuntimeError:  # a real failure is raised again by the last wait
        return bool(work.is_completed())


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor viewed as uint8. Backends know only some dtypes, but can move the bytes of any."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_memory(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes. `.numpy()` would mark its storage as foreign, and so end copy-on-write."""
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr() or 1)
    memory.owner = tensor
    return memoryview(memory).cast("B") if tensor.nbytes else memoryview(bytearray())

"""Moving bytes over torch.distributed. Callers must have agreed first: nothing here checks that ranks match.

Note [NCCL]. Gloo hides these rules, so tests/ranks/test_nccl_rules.py checks them by other means.
- Every communicator is created at start-up, and all ranks launch collectives in one order.
- `wait()` only orders streams. Every handle is waited on, and nothing is decided by whether one is done.
- The watchdog kills the process at its timeout. It gets a longer one, and `read` polls an event instead.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.errors import MeshError
from fzero.ranks.grid import Axes, Grid

T = TypeVar("T")

_WAIT_SLICE = timedelta(milliseconds=100)  # Ctrl-C is noticed between slices
_WATCHDOG_MARGIN = 60.0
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
    """One rank's communicators: one for each set of axes, and a CPU one for headers that spans the mesh."""

    def __init__(self, grid: Grid, rank: int, device: torch.device, timeout: float) -> None:
        self.grid, self.rank, self.device, self.timeout = grid, rank, device, timeout
        # Gloo's own gather and reduce-scatter are several times slower than pairwise exchanges.
        self.native = device.type == "cuda"
        self._in_flight: dict[Any, None] = {}
        self._control = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._groups: dict[Axes, Any] = {}
        backend, patience = backend_for(device, timeout)
        for axes in grid.subsets():
            self._groups[axes], _ = dist.new_subgroups_by_enumeration(
                grid.groups(axes), timeout=timedelta(seconds=patience), backend=backend
            )

    def connect(self) -> None:
        """NCCL makes a communicator on first use: use each now, in one order."""
        for axes in self._groups:
            self.read(self.all_reduce(torch.zeros(1, device=self.device), axes).wait())

    def all_gather(self, rows: Tensor, axes: Axes) -> Pending[Tensor]:
        """Fill the other ranks' rows of `rows`, in place. It has a row for each rank along `axes`."""
        group, me, count = self._place(axes)
        if count == 1 or rows.numel() == 0:
            return Pending(lambda: rows)
        raw = rows.view(torch.uint8)
        if self.native:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            works = [gather(raw.view(-1), raw[me], group=group, async_op=True)]
        else:
            works = [self._shift(raw[me], raw[(me - by) % count], by, axes) for by in range(1, count)]
        return self._after(works, lambda: rows)

    def reduce_scatter(self, rows: Tensor, axes: Axes) -> Pending[Tensor]:
        """The sum over ranks of this rank's row, in new memory."""
        group, me, count = self._place(axes)
        if count == 1 or rows.numel() == 0:
            return Pending(rows[me].clone)
        if self.native:
            total = torch.empty_like(rows[me])
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return self._after([reduce(total, rows.view(-1), group=group, async_op=True)], lambda: total)
        parts = [torch.empty_like(rows[me]) for _ in range(1, count)]
        works = [self._shift(rows[(me + by) % count], part, by, axes) for by, part in enumerate(parts, 1)]

        def add_up() -> Tensor:
            for part in [*parts[1:], rows[me]]:
                parts[0].add_(part)
            return parts[0]

        return self._after(works, add_up)

    def all_reduce(self, tensor: Tensor, axes: Axes, operation: str = "sum") -> Pending[Tensor]:
        """Reduce a contiguous tensor in place."""
        group, _, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        work = dist.all_reduce(tensor, _OPERATIONS[operation], group=group, async_op=True)
        return self._after([work], lambda: tensor)

    def broadcast(self, tensor: Tensor, axes: Axes, source: int) -> Pending[Tensor]:
        """Overwrite a contiguous tensor with that of the rank at `source` along `axes`."""
        group, _, count = self._place(axes)
        if count == 1 or tensor.numel() == 0:
            return Pending(lambda: tensor)
        work = dist.broadcast(as_bytes(tensor), group=group, group_src=source, async_op=True)
        return self._after([work], lambda: tensor)

    def all_to_all(self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], axes: Axes) -> Pending[Tensor]:
        """Send consecutive runs of `flat` to each rank along `axes`, and join the runs that arrive."""
        group, _, count = self._place(axes)
        if count == 1:
            return Pending(flat.clone)
        arrived, width = flat.new_empty(sum(receiving)), flat.element_size()
        counts = [n * width for n in receiving], [n * width for n in sending]
        work = dist.all_to_all_single(as_bytes(arrived), as_bytes(flat), *counts, group=group, async_op=True)
        return self._after([work], lambda: arrived)

    def maximum_of_headers(self, header: list[int]) -> list[int]:
        tensor = torch.tensor(header, dtype=torch.int64, device="cpu")
        if self.grid.size() > 1:
            self._wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._control, async_op=True))
        return tensor.tolist()

    def gather_messages(self, message: bytes, longest: int) -> list[bytes]:
        """Every rank's message, padded with zeros to the longest."""
        mine = torch.frombuffer(bytearray(message.ljust(longest, b"\0")), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.grid.size())]
        self._wait(dist.all_gather(everyone, mine, group=self._control, async_op=True))
        return [row.numpy().tobytes() for row in everyone]

    def read(self, tensor: Tensor) -> Any:
        """`tensor.tolist()`, without blocking past the timeout on a collective that never ends."""
        if tensor.is_cuda:
            event = torch.cuda.Event()
            event.record()
            poll(event.query, self.timeout)
        return tensor.tolist()

    def settle(self) -> None:
        """Wait for whatever was launched and then abandoned."""
        self._finish(list(self._in_flight))

    def close(self) -> None:
        self._in_flight.clear()
        for group in [*self._groups.values(), self._control]:
            with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # already gone with the default
                dist.destroy_process_group(group)
        self._groups, self._control = {}, None

    def _place(self, axes: Axes) -> tuple[Any, int, int]:
        axes = self.grid.active(axes)
        return self._groups.get(axes), self.grid.index(self.rank, axes), self.grid.size(axes)

    def _shift(self, send: Tensor, receive: Tensor, by: int, axes: Axes) -> Any:
        """Send to the rank `by` places ahead, and receive from the one as far behind, with no copy."""
        group, me, count = self._place(axes)
        sending, receiving = [0] * count, [0] * count
        sending[(me + by) % count] = receiving[(me - by) % count] = send.numel()
        return dist.all_to_all_single(receive, send, receiving, sending, group=group, async_op=True)

    def _after(self, works: list[Any], result: Callable[[], T]) -> Pending[T]:
        self._in_flight.update(dict.fromkeys(works))

        def finish() -> T:
            self._finish(works)
            return result()

        return Pending(finish)

    def _finish(self, works: list[Any]) -> None:
        for work in works:
            self._in_flight.pop(work, None)
            self._wait(work, sliced=not self.native)

    def _wait(self, work: Any, sliced: bool = True) -> None:
        try:
            while sliced and not work.is_completed():
                with contextlib.suppress(RuntimeError):  # a real failure is raised again below
                    work.wait(_WAIT_SLICE)
            work.wait()
        except RuntimeError as error:
            raise _lost(self.timeout, f" The backend said: {error}") from error


def backend_for(device: torch.device, timeout: float) -> tuple[str, float]:
    """The backend that moves a device's data, and the timeout to give it."""
    return ("nccl", timeout + _WATCHDOG_MARGIN) if device.type == "cuda" else ("gloo", timeout)


def poll(done: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done():
        if time.monotonic() > deadline:
            raise _lost(timeout)
        time.sleep(0)


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype, though they know only some."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _lost(timeout: float, detail: str = "") -> MeshError:
    return MeshError(
        f"Another rank has exited, or did not answer within {timeout:g} s, so the mesh is closed. "
        f"Look for that rank's error; if it was only slow, raise Mesh(timeout=).{detail}"
    )

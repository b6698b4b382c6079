"""Rank 0 of a mesh whose other ranks do not exist. They always agree with it, and nothing is sent."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fzero.runtime.backend.collective_check import CollectiveChecker, Post
from fzero.runtime.backend.process_groups import GroupMaker, Groups
from fzero.runtime.backend.transport import Pending, Transport
from fzero.runtime.backend.watchdog import Watchdog
from fzero.runtime.grid import Axes, Grid
from fzero.runtime.mesh import mesh_of_worker
from fzero.runtime.rank import Rank
from fzero.sharding.offload import Location, OffloadedShard
from fzero.training.planning.tensors import CPU, Simulation

T = TypeVar("T")

OFFLOADED = "offloaded to "


class SimulatedRank(Rank):
    """Runs a call as a real rank does, in a `Simulation`. What the call raises reaches the program unchanged."""

    def __init__(self, grid: Grid, simulation: Simulation, *, is_cuda: bool) -> None:
        super().__init__(_SimulatedTransport(grid, simulation, is_cuda), [], contextlib.ExitStack())
        self.checker, self.mesh = _AgreeingChecker(self.transport), mesh_of_worker(self)
        self.simulated_shard = functools.partial(_SimulatedShard, simulation, is_cuda)

    def _run(self, name: str, job: Callable[[], T]) -> T:
        return job()

    def read(self, values: Tensor | None = None) -> list[float]:
        return [] if values is None else [0.0] * len(values)


class _AgreeingChecker(CollectiveChecker):
    def _exchange(self, mine: Post) -> list[Post]:
        self._highest_level = mine.level
        return [mine] * self.transport.grid.size()

    def committed(self) -> Any:
        return contextlib.nullcontext()


class _NoGroups(GroupMaker):
    def __init__(self) -> None:
        pass

    def for_headers(self) -> Groups:
        return Groups()

    for_data = for_headers


class _NoWatchdog(Watchdog):
    def __init__(self) -> None:
        pass

    def leave(self, farewell: str) -> None:
        pass


class _SimulatedTransport(Transport):
    """Allocates what the real transport does, and holds a collective's operands until it is waited for."""

    def __init__(self, grid: Grid, simulation: Simulation, is_cuda: bool) -> None:
        super().__init__(grid, 0, CPU, _NoWatchdog(), _NoGroups())
        self.native, self._simulation = is_cuda, simulation

    def all_gather(self, buffers: Sequence[Tensor], own_parts: Sequence[Tensor], axes: Axes) -> Pending[None]:
        return self._filling(buffers, None, axes)

    def reduce_scatter(self, buffers: Sequence[Tensor], axes: Axes) -> Pending[list[Tensor]]:
        count = self.grid.size(axes)
        totals = [x.new_empty((x.shape[0] // count, *x.shape[1:])) for x in buffers]
        # On Gloo each peer's part arrives in memory of its own, and one of them in the total's.
        parts = [] if self.native else [x.new_empty(x.numel() * max(0, count - 2)) for x in totals]
        return self._filling(totals, totals, axes, held=[*buffers, *parts])

    def exchange(self, buffer: Tensor, axes: Axes) -> Pending[Sequence[Tensor]]:
        count = self.grid.size(axes)
        arrived = buffer.new_empty((count if self.native else count - 1, buffer.numel() // count))
        # One part stands for all, since they are added in place.
        return self._filling([arrived], [buffer.view(count, -1)[0]], axes, held=[buffer])

    def all_reduce(self, tensor: Tensor, axes: Axes, operation: str = "sum") -> Pending[Tensor]:
        return self._filling([tensor], tensor, axes)

    def broadcast(self, tensor: Tensor, axes: Axes, source: int) -> Pending[Tensor]:
        return self._filling([tensor], tensor, axes)

    def reduce(self, tensor: Tensor, axes: Axes, target: int) -> Pending[Tensor]:
        return self._filling([tensor], tensor, axes)

    def all_to_all(self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], axes: Axes) -> Pending[Tensor]:
        arrived = flat.new_empty(sum(receiving))
        return self._filling([arrived], arrived, axes, held=[flat])

    def _filling(self, outputs: Sequence[Tensor], result: T, axes: Axes, held: Sequence[Tensor] = ()) -> Pending[T]:
        """A collective that writes other ranks' values to `outputs`."""
        if self.grid.size(axes) == 1:
            outputs, held = outputs if held else (), ()  # a lone rank only copies, and at once
        for output in outputs:
            self._simulation.overwrite(output)
        return Pending(lambda: (result, outputs, held)[0])


class _SimulatedShard(OffloadedShard):
    """An offloaded shard, which is counted under its location."""

    def __init__(self, simulation: Simulation, is_cuda: bool, shard: Tensor, location: Location) -> None:
        super().__init__(shard, location)
        self._simulation = simulation
        self._loads_early = is_cuda or location != "cpu"  # a CPU copies from its own memory only when it must
        simulation.ledger.hold(self, self.nbytes, f"{OFFLOADED}{location}")

    def start_loading(self) -> Callable[[], Tensor]:
        if not self._loads_early:
            return self.cpu().clone
        shard = self.cpu().clone()
        return lambda: shard

    def cpu(self) -> Tensor:
        memory = self._simulation.hollow(self.shape, self.dtype)
        self._simulation.ledger.hold(memory.untyped_storage(), 0, "consts")
        return memory

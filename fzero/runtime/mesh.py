"""The mesh: ranks on named axes, either launched from outside or started here as local workers."""

import contextlib
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from fzero.errors import MeshError, OutOfMemoryError, UsageError, require_int, require_number
from fzero.runtime import background, memory_stats, signals
from fzero.runtime.backend.collective_check import Comparison, Withdrawn
from fzero.runtime.grid import Grid
from fzero.runtime.job import join_alone, join_launch
from fzero.runtime.launch.env import choose_device, plan_workers, read_launch
from fzero.runtime.local.controller import Workers, usable_cores
from fzero.runtime.notebook import note_mesh
from fzero.runtime.rank import Rank, on_a_rank
from fzero.runtime.user_frames import users_traceback
from fzero.tables import Table, colour_of

T = TypeVar("T")

_FOREVER = 1e9  # 31 years; much more overflows torch's clocks
_RANKS_SHOWN = 16
_LESS_MEMORY = "To use less, pass fewer rows or raise microbatches=, and drop the states that you no longer need."

_launched: list[weakref.ref["Mesh"]] = []


class _NoRanks:
    """Stands for the ranks of an abstract mesh."""

    closed_by = "it came from fz.Mesh.abstract, which has no ranks, and serves only trainer.plan and fz.autotune."

    def __init__(self, places: list[str]) -> None:
        self.places = places

    def close(self, reason: str) -> None:
        pass


class Mesh:
    """Ranks, arranged on named axes. Each rank is a process, with its own GPU if there are any.

    Under a launcher such as torchrun, or with a process group already up, the mesh joins those processes and
    each runs the whole program. Otherwise it starts local workers, which the calling process controls.
    `Mesh()` is one "data" axis over all launched processes, else all GPUs, else all cores.

    `timeout` is how many seconds a rank waits for the others before the mesh closes with an error.

    >>> with fz.Mesh(replica=1, data=2, device="cpu") as mesh:
    ...     mesh.size, mesh.shape
    (2, {'replica': 1, 'data': 2})
    """

    process_index: int = 0
    """This process's number among those that run the program: 0 in a notebook."""
    process_count: int = 1
    """How many processes run the program: 1 in a notebook."""
    _is_traced = False

    def __init__(self, *, device: str | torch.device | None = None, timeout: float = 600.0, **axis_sizes: int) -> None:
        if on_a_rank():
            raise UsageError("A mesh cannot be made inside shard_map or a loss_fn. Make it in the main program.")
        timeout = _FOREVER if timeout == math.inf else require_number("timeout", timeout, positive=True)
        timeout = min(_FOREVER, timeout)
        sizes = _checked_sizes(axis_sizes)
        self._ranks: Rank | Workers | _NoRanks
        if (launch := read_launch(os.environ)) is None:
            self._grid, devices = plan_workers(sizes, device, torch.cuda.device_count(), usable_cores())
            self._ranks = Workers(self, self._grid, devices, timeout)
            note_mesh(self)
            return
        self._grid = Grid.of(sizes or {"data": launch.world_size})
        self.process_index, self.process_count = launch.rank, launch.world_size
        self._ranks = join_launch(launch, self._grid, device, timeout)
        self._ranks.mesh = self
        _launched.append(weakref.ref(self))

    @classmethod
    def abstract(cls, *, device: str = "cuda", **axis_sizes: int) -> "Mesh":
        """A mesh with no processes, on which to plan for a cluster. `device` is "cuda" or "cpu", whatever is here.

        It counts as launched, so `fz.local(rows)` are the rows of each rank.

        >>> fz.Mesh.abstract(replica=128, data=8).size
        1024
        """
        if device not in ("cuda", "cpu"):
            raise UsageError(f'device must be "cuda" or "cpu", not {device!r}.')
        if not axis_sizes:
            raise UsageError("An abstract mesh needs the size of each axis, as in fz.Mesh.abstract(data=64).")
        mesh = object.__new__(cls)
        mesh._grid = Grid.of(_checked_sizes(axis_sizes))
        mesh._ranks, mesh.process_count = _NoRanks([device] * mesh.size), mesh.size
        return mesh

    @property
    def is_abstract(self) -> bool:
        """Whether it came from `Mesh.abstract`."""
        return isinstance(self._ranks, _NoRanks)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._grid.size()

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(zip(self._grid.names, self._grid.sizes, strict=True))

    def memory_stats(self) -> list[memory_stats.MemoryStats]:
        """Each rank's `present` and `peak` bytes, in rank order. All launched processes must call it.

        >>> [0 < rank.present <= rank.peak for rank in mesh.memory_stats()]
        [True, True]
        """
        return run(self, "mesh.memory_stats", memory_stats.of_all_ranks)

    def close(self) -> None:
        """End the local workers, or leave the launched job. Values that are sharded on the mesh go with it."""
        try:
            signals.deliver_deferred()
            background.finish(self, together=True)
        finally:
            self._ranks.close("close() was called, or its `with` block ended.")

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
            return
        try:
            background.finish(self, together=False)
        finally:
            self._ranks.close(f"its `with` block raised:\n{users_traceback(error)}")

    def __repr__(self) -> str:
        if self.is_abstract:
            return f"{self._grid} (abstract)"
        return f"{self._grid}{'' if self._ranks.closed_by is None else ' (closed)'}"

    def _repr_html_(self) -> str:
        grid, ranks = self._grid, range(min(self.size, _RANKS_SHOWN))
        rows = [(*(str(grid.index(rank, [axis])) for axis in grid.names), self._ranks.places[rank]) for rank in ranks]
        chips = [f'<span style="background:{colour_of(r)};color:white;padding:1px 8px">{r}</span>' for r in ranks]
        kinds = {Workers: "local workers", _NoRanks: "no processes"}
        title = f"{self!r}: {kinds.get(type(self._ranks), 'launched processes')}"
        hidden = self.size - len(ranks)
        note = f"{hidden} more ranks are not shown." if hidden else ""
        return Table(title, (*grid.names, "device"), rows, ">" * len(grid.names) + "<", note, chips).html()

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self!r} is made of processes: it cannot be copied, saved or sent to another mesh.")


def _checked_sizes(axis_sizes: dict[str, int]) -> dict[str, int]:
    return {name: require_int(f"The size of axis {name!r}", n, 1) for name, n in axis_sizes.items()}


def mesh_of_worker(rank: Rank) -> Mesh:
    """The mesh as a local worker sees it, should the user's function mention it."""
    mesh = object.__new__(Mesh)
    mesh._grid, mesh._ranks = rank.grid, rank
    return mesh


def mesh_of_this_process(device: str | torch.device) -> Mesh:
    """A mesh whose one rank is this process, for functions that cannot be sent to a local worker."""
    rank = join_alone(Grid.of({"data": 1}), choose_device(device, 0, torch.cuda.device_count()), _FOREVER)
    rank.mesh = mesh_of_worker(rank)
    return rank.mesh


def launched_mesh() -> Mesh | None:
    """The oldest mesh of launched processes that is still open."""
    _launched[:] = [ref for ref in _launched if (mesh := ref()) is not None and is_open(mesh)]
    return _launched[0]() if _launched else None


def is_open(mesh: Mesh) -> bool:
    return mesh._ranks.closed_by is None


def grid_of(mesh: Mesh) -> Grid:
    """The axes of `mesh`. This also checks that the user passed a mesh."""
    if not isinstance(mesh, Mesh):
        raise UsageError(f"mesh must be a fz.Mesh, such as fz.Mesh(data=2), not {type(mesh).__name__}.")
    return mesh._grid


def device_type_of(mesh: Mesh) -> str:
    return "cuda" if mesh._ranks.places[0].startswith("cuda") else "cpu"


def own_rank(mesh: Mesh) -> Rank | None:
    """This process's rank, or None if the process controls local workers."""
    return mesh._ranks if isinstance(mesh._ranks, Rank) else None


def run(
    mesh: Mesh,
    name: str,
    fn: Callable[..., T],
    *args: Any,
    own: Callable[[int], Any] | None = None,
    less_memory: Callable[[], str] = lambda: _LESS_MEMORY,
) -> T:
    """Call `fn(rank, *args)` on every rank, and return this process's result, or the first worker's.

    With `own`, it is `fn(rank, own(rank.index), *args)`, and a local worker is sent only its own value.
    `fn` must pass a barrier before it moves data. `less_memory` gives the advice for an `OutOfMemoryError`.
    """
    ranks = mesh._ranks
    if on_a_rank():
        raise UsageError(
            f"{name} involves all ranks, so it cannot run inside shard_map or a loss_fn. "
            "Call it in the main program, or use a collective such as fz.all_gather."
        )
    if ranks.closed_by is not None or isinstance(ranks, _NoRanks):
        raise MeshError(f"{name} needs {mesh._grid}, which is closed. Make a new mesh. The cause: {ranks.closed_by}")

    def own_arguments(index: int) -> tuple[Any, ...]:
        return () if own is None else (own(index),)

    comparison = None
    if isinstance(ranks, Rank):  # the comparison is for this call, not for one that a signal handler makes first
        comparison, ranks.checker.comparison = ranks.checker.comparison, None
    try:
        with signals.held():
            if isinstance(ranks, Rank):
                return _call_launched(ranks, name, lambda: fn(ranks, *own_arguments(ranks.index), *args), comparison)
            with torch.profiler.record_function(f"fzero: {name}") if mesh._is_traced else contextlib.nullcontext():
                return ranks.call(name, fn, args, own_arguments)
    except OutOfMemoryError as error:
        error.args = (f"{error}\n{less_memory()}",)
        raise


def _call_launched(rank: Rank, name: str, job: Callable[[], T], comparison: Comparison | None) -> T:
    """Run `job` as one call on a launched rank.

    If other processes are in a signal handler and not in this call, run the handler here too, and try again.
    """
    while rank.closed_by is None:
        rank.checker.comparison = comparison
        with contextlib.suppress(Withdrawn):
            return rank.call(name, job)
        signals.handle_waiting()
    raise MeshError(f"A signal's handler closed the mesh before {name}.")

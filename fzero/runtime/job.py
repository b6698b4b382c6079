"""Joining the other processes of a job: the start-up checks, the failure detector and the default process group."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fzero.errors import Error, MeshError
from fzero.runtime.backend.cuda_monitor import Monitor
from fzero.runtime.backend.failure_detector import FailureDetector, neighbours
from fzero.runtime.backend.process_groups import GroupMaker
from fzero.runtime.backend.transport import Transport
from fzero.runtime.backend.watchdog import Watchdog
from fzero.runtime.grid import Grid, name_ranks
from fzero.runtime.launch.env import Launch, choose_device, require_rank, use_device
from fzero.runtime.launch.rank_info import RankInfo, is_loopback, own_info
from fzero.runtime.launch.rendezvous import Membership, rendezvous
from fzero.runtime.launch.store import PortTaken, launched_address, launchers_store
from fzero.runtime.rank import Rank

_SHORTEST_START_SECONDS = 10.0  # processes import at different speeds, however short the timeout
_NOTIFY_SECONDS = 5.0  # how long a process that cannot start tries to tell the others why

# Takes how many seconds to try for. Returns a store, and whether this process leads the rendezvous on it.
OpenStore = Callable[[float], tuple[dist.Store, bool]]

_meshes_on_our_group = 0  # if fzero made the default process group, it ends with the last of them


def join(info: RankInfo, grid: Grid, timeout: float, open_store: OpenStore, *, default_group: bool = True) -> Rank:
    """Rendezvous with the other processes, connect to them, and return this process's rank."""
    with contextlib.ExitStack() as resources:
        detector = resources.enter_context(contextlib.closing(FailureDetector(info.address)))
        patience = max(timeout, _SHORTEST_START_SECONDS)
        store, membership = _retry_rendezvous(info._replace(port=detector.port), open_store, patience)
        peers = [membership.infos[peer] for peer in neighbours(info.rank, info.world_size)]
        reachable = [p for p in peers if p.host == info.host or p.address == info.address or not is_loopback(p.address)]
        watchdog = Watchdog(info.rank, info.world_size, detector, patience)
        watchdog.begin("fz.Mesh")
        addresses = {p.rank: (p.address, p.port) for p in reachable}
        if unlinked := detector.connect(addresses, membership.name, watchdog.react):
            message = f"Rank {info.rank} has no direct link to {name_ranks(unlinked)}, so a death may be named late."
            warnings.warn(message, stacklevel=4)
        device = torch.device(info.device)

        def connect() -> tuple[Transport, contextlib.ExitStack]:
            with contextlib.ExitStack() as groups:
                use_device(device)
                own_store = dist.PrefixStore(membership.name, store)
                if default_group:
                    groups.enter_context(_default_group(own_store, info, patience))
                maker = GroupMaker(grid, info.rank, device, own_store, patience)
                transport = groups.enter_context(
                    contextlib.closing(Transport(grid, info.rank, device, watchdog, maker))
                )
                return transport, groups.pop_all()

        try:
            transport, groups = watchdog.run_watched(connect)
            resources.enter_context(groups)
            use_device(device)
        except BaseException as error:
            watchdog.leave(f"it could not start: {error}")
            raise
        watchdog.timeout = timeout
        watchdog.begin("")
        if transport.groups.is_nccl and transport.groups:
            resources.callback(Monitor(transport).close)
        return Rank(transport, membership.infos, resources.pop_all())


def join_launch(launch: Launch, grid: Grid, requested_device: Any, timeout: float) -> Rank:
    """Join the job that a launcher started. A process that cannot start tells the others why, and then raises."""
    address = launched_address()
    may_host = True
    try:
        require_rank(launch)
        device = choose_device(requested_device, launch.local_rank, torch.cuda.device_count())
        if grid.size() != launch.world_size:
            raise MeshError(
                f"{grid} has {grid.size()} ranks, but WORLD_SIZE is {launch.world_size}. "
                "Launch that many processes, or use Mesh() to take them all."
            )
    except Error as error:
        problem = error
    else:
        try:
            info = own_info(*launch, grid, device, address)
            return join(info, grid, timeout, functools.partial(launchers_store, launch.rank == 0))
        except PortTaken as error:
            problem, may_host = MeshError(str(error)), False
    info = own_info(*launch, grid, torch.device("cpu"), address)._replace(problem=str(problem))
    with contextlib.suppress(MeshError, PortTaken):  # tell the others, if they can be reached, so that they do not wait
        _retry_rendezvous(info, functools.partial(launchers_store, launch.rank == 0 and may_host), _NOTIFY_SECONDS)
    raise type(problem)(f"The mesh cannot start on {info}: {problem}")


def join_alone(grid: Grid, device: torch.device, timeout: float) -> Rank:
    """Make this process the only rank of a job. It gets no default group, which would make it look launched."""
    info = own_info(0, 1, 0, grid, device, "127.0.0.1")
    return join(info, grid, timeout, lambda patience: (dist.HashStore(), True), default_group=False)


def _retry_rendezvous(info: RankInfo, open_store: OpenStore, patience: float) -> tuple[dist.Store, Membership]:
    """Open the store and rendezvous on it. If the store goes away, try again for up to `patience` seconds."""
    deadline = time.monotonic() + patience
    while True:
        try:
            store, leads = open_store(patience)
            return store, rendezvous(store, info, leads, patience)
        except dist.DistError as error:  # this may have been the store of a mesh that rank 0 was closing
            if time.monotonic() > deadline:
                raise MeshError(f"Rank {info.rank} lost the job's store during start-up: {error}") from error
            time.sleep(0.1)


@contextlib.contextmanager
def _default_group(store: dist.Store, info: RankInfo, patience: float) -> Iterator[None]:
    """Keep torch.distributed's default process group up during the block, making one if there is none."""
    global _meshes_on_our_group
    if dist.is_initialized() and not _meshes_on_our_group:  # the program's own
        yield
        return
    if not dist.is_initialized():
        backend = "gloo" if info.device == "cpu" else "cpu:gloo,cuda:nccl"
        # The program may use it too, for as long as a rank may wait.
        dist.init_process_group(
            backend, store=store, rank=info.rank, world_size=info.world_size, timeout=timedelta(seconds=patience)
        )
    _meshes_on_our_group += 1
    try:
        yield
    finally:
        _meshes_on_our_group -= 1
        if not _meshes_on_our_group and dist.is_initialized():
            dist.destroy_process_group()

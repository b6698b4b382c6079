"""Joining the other processes of a job: its store, the start-up checks, and torch's default process group."""

import contextlib
import functools
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fzero.errors import Error, MeshError
from fzero.ranks.cards import Card, address_of_host, is_loopback, own_card
from fzero.ranks.grid import Grid, name_ranks
from fzero.ranks.launch import Launch, choose_device, read_master
from fzero.ranks.lifelines import Lifelines, neighbours
from fzero.ranks.muster import Roll, muster
from fzero.ranks.rank import Rank
from fzero.ranks.transport import Transport
from fzero.ranks.watch import Watch

_SHORTEST_START_SECONDS = 10.0  # processes import at different speeds, however short the timeout
_COURTESY_SECONDS = 5.0  # how long a process that cannot start tries to tell the others why

# Given how long to try, a store, and whether this process leads the muster on it.
OpenStore = Callable[[float], tuple[dist.Store, bool]]

_meshes_on_our_group = 0  # if fzero made the default process group, it ends with the last of them


def join(card: Card, grid: Grid, timeout: float, open_store: OpenStore) -> Rank:
    """This process's rank, once all processes have been admitted and connected."""
    with contextlib.ExitStack() as resources:
        lifelines = resources.enter_context(contextlib.closing(Lifelines(card.address)))
        patience = max(timeout, _SHORTEST_START_SECONDS)
        store, roll = _admitted(card._replace(port=lifelines.port), open_store, patience)
        peers = [roll.cards[peer] for peer in neighbours(card.rank, card.world_size)]
        reachable = [p for p in peers if p.host == card.host or p.address == card.address or not is_loopback(p.address)]
        lifelines.dial(card.rank, {p.rank: (p.address, p.port) for p in reachable if p.rank > card.rank}, roll.name)

        device = torch.device(card.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        watch = Watch(card.rank, card.world_size, lifelines, patience)
        watch.begin("fz.Mesh")
        try:
            resources.enter_context(_default_group(dist.PrefixStore(roll.name, store), card, patience))
            transport = resources.enter_context(contextlib.closing(Transport(grid, card.rank, device, watch)))
        except RuntimeError as error:
            raise MeshError(
                f"The ranks could not connect: {error}\nCheck the firewall, and GLOO_SOCKET_IFNAME."
            ) from error
        transport.maximum_of_headers([0])  # now all have dialled
        if unlinked := lifelines.answer([peer.rank for peer in peers], roll.name, watch.react):
            message = f"Rank {card.rank} has no direct link to {name_ranks(unlinked)}, so a death may be named late."
            warnings.warn(message, stacklevel=3)
        transport.connect()
        watch.timeout = timeout
        watch.begin("")
        return Rank(transport, roll.cards, resources.pop_all())


def join_launch(launch: Launch, grid: Grid, requested_device: Any, timeout: float) -> Rank:
    address, may_host = _launched_address(), True
    try:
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
            card = own_card(*launch, grid, device, address)
            return join(card, grid, timeout, functools.partial(_launchers_store, launch.rank == 0))
        except _PortTaken as error:
            problem, may_host = MeshError(str(error)), False
    card = own_card(*launch, grid, torch.device("cpu"), address)._replace(problem=str(problem))
    with contextlib.suppress(
        MeshError, _PortTaken
    ):  # tell the others, if they can be reached, so that they do not wait
        _admitted(card, functools.partial(_launchers_store, launch.rank == 0 and may_host), _COURTESY_SECONDS)
    raise type(problem)(f"The mesh cannot start on {card}: {problem}")


class _PortTaken(Exception):
    pass


def _admitted(card: Card, open_store: OpenStore, patience: float) -> tuple[dist.Store, Roll]:
    deadline = time.monotonic() + patience
    while True:
        try:
            store, leads = open_store(patience)
            return store, muster(store, card, leads, patience)
        except dist.DistError as error:  # this may have been the store of a mesh that rank 0 was closing
            if time.monotonic() > deadline:
                raise MeshError(f"Rank {card.rank} lost the job's store during start-up: {error}") from error
            time.sleep(0.1)


@contextlib.contextmanager
def _default_group(store: dist.Store, card: Card, patience: float) -> Iterator[None]:
    global _meshes_on_our_group
    if dist.is_initialized() and not _meshes_on_our_group:  # the program's own
        yield
        return
    if not dist.is_initialized():
        backend = "gloo" if card.device == "cpu" else "cpu:gloo,cuda:nccl"
        # The program may use it too, for as long as a rank may wait.
        dist.init_process_group(
            backend, store=store, rank=card.rank, world_size=card.world_size, timeout=timedelta(seconds=patience)
        )
    _meshes_on_our_group += 1
    try:
        yield
    finally:
        _meshes_on_our_group -= 1
        if not _meshes_on_our_group and dist.is_initialized():
            dist.destroy_process_group()


def _launchers_store(leads: bool, patience: float) -> tuple[dist.Store, bool]:
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store(), leads
    host, port = read_master(os.environ)
    timeout = timedelta(seconds=patience)
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun then hosts the store
    if leads and not has_agent:
        try:
            # Given only an address, a TCPStore listens on every interface.
            listener = socket.create_server((host, port)).detach() if host in ("127.0.0.1", "localhost") else None
            options = {"master_listen_fd": listener} if listener else {"multi_tenant": True}
            return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, **options), True
        except (OSError, dist.DistError) as error:
            raise _PortTaken(
                f"Rank 0 cannot listen on MASTER_PORT {port}: {error}. "
                "Another job uses it, or another process has RANK 0 too. Choose a free port, and one RANK a process."
            ) from error
    _await_listener(host, port, patience)
    return dist.TCPStore(host, port, None, False, timeout), leads


def _await_listener(host: str, port: int, patience: float) -> None:
    """A TCPStore would wait too, but past its timeout, and deaf to Ctrl-C."""
    deadline = time.monotonic() + patience
    while True:
        try:
            socket.create_connection((host, port), min(patience, 5.0)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise MeshError(
                    f"Rank 0 did not answer at MASTER_ADDR {host} and MASTER_PORT {port} within {patience:g} s "
                    f"({error}). Check both, and rank 0's own output."
                ) from None
            time.sleep(0.05)


def _launched_address() -> str:
    """This host's address on the way to rank 0."""
    with contextlib.suppress(KeyError, OSError):
        places = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, place = min(places, key=lambda found: found[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # this only looks up the route
            return str(probe.getsockname()[0])
    return address_of_host()

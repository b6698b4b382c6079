"""The key-value store at which the processes of a launched job first meet."""

import contextlib
import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from fzero.errors import MeshError
from fzero.runtime.launch.env import as_under_torchrun, read_master
from fzero.runtime.launch.rank_info import address_of_host


class PortTaken(Exception):
    """Rank 0 cannot listen on MASTER_PORT."""


def launchers_store(leads: bool, patience: float) -> tuple[dist.Store, bool]:
    """Connect to the job's store, or host it if this process `leads` and no launcher does. `leads` is returned too."""
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store(), leads
    host, port = read_master(os.environ)
    timeout = timedelta(seconds=patience)
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun then hosts the store
    if leads and not has_agent:
        try:
            return _host_store(host, port, timeout), True
        except (OSError, dist.DistError) as error:
            raise PortTaken(
                f"Rank 0 cannot listen on MASTER_PORT {port}: {error}. "
                "Another job uses it, or another process has RANK 0 too. Choose a free port, and one RANK a process."
            ) from error
    _await_listener(host, port, patience)
    return dist.TCPStore(host, port, None, False, timeout), leads


def _host_store(host: str, port: int, timeout: timedelta) -> dist.Store:
    """Start the store's server, or by `multi_tenant` share that of an earlier mesh which a traceback still holds."""
    global _listening
    descriptor = None
    if _listening_descriptor() is None:
        if host in ("127.0.0.1", "localhost"):  # left to itself, a TCPStore listens on every interface
            listener = socket.create_server((host, port))
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
        descriptor = listener.detach()
        _listening = descriptor, os.fstat(descriptor)
    return dist.TCPStore(host, port, None, True, timeout, False, multi_tenant=True, master_listen_fd=descriptor)


_listening: tuple[int, os.stat_result] | None = None


def _listening_descriptor() -> int | None:
    """The file descriptor on which this process's store listens, if it is still open."""
    with contextlib.suppress(OSError):
        if _listening is not None and os.path.samestat(os.fstat(_listening[0]), _listening[1]):
            return _listening[0]
    return None


def _stop_listening_in_child() -> None:
    """Close the store's port in a forked child, such as a data loader's, which would keep it from the next mesh."""
    if (descriptor := _listening_descriptor()) is not None:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), descriptor)


os.register_at_fork(after_in_child=_stop_listening_in_child)


def _await_listener(host: str, port: int, patience: float) -> None:
    """Wait until the store accepts connections. A TCPStore would wait too, but past its timeout, ignoring Ctrl-C."""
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


def launched_address() -> str:
    """This host's address on the way to rank 0."""
    with contextlib.suppress(KeyError, OSError):
        places = socket.getaddrinfo(as_under_torchrun(os.environ)["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, place = min(places, key=lambda found: found[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(place)  # this only looks up the route
            return str(probe.getsockname()[0])
    return address_of_host()

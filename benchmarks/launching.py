"""Ranks under torchrun that wait for orders, so that a benchmark can let them take turns with anything else."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle

T = TypeVar("T")

_SETTINGS = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore::FutureWarning"}  # DeepSpeed warns at each collective


class Ranks:
    def __init__(self, channels: list[Connection]) -> None:
        self._channels = channels

    def each(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """`fn(*args)` on every rank. The results are in no particular order."""
        for channel in self._channels:
            channel.send_bytes(cloudpickle.dumps((fn, args)))
        results, waiting = [], set(self._channels)
        while waiting:
            for ready in wait(list(waiting)):
                assert isinstance(ready, Connection)
                waiting.remove(ready)
                try:
                    results.append(ready.recv())
                except EOFError:
                    sys.exit("A rank failed. Its error is above.")
        return results


@contextlib.contextmanager
def launched(count: int, environ: Mapping[str, str] = {}) -> Iterator[Ranks]:
    """`count` processes with one thread each."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "orders"))
        listener.listen(count)
        listener.settimeout(1)
        command = [*launcher, f"--nproc-per-node={count}", __file__, address]
        channels: list[Connection] = []
        with subprocess.Popen(command, env={**os.environ, **_SETTINGS, **environ}) as job:
            try:
                while len(channels) < count:
                    if job.poll() is not None:
                        sys.exit("The ranks did not start.")
                    with contextlib.suppress(TimeoutError):
                        channels.append(Connection(listener.accept()[0].detach()))
                yield Ranks(channels)
            except (Exception, KeyboardInterrupt):  # if a rank has failed, torchrun ends the others
                job.terminate()
                raise
            finally:
                for channel in channels:
                    channel.close()


def serve(address: str) -> None:
    with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(EOFError):
        line.connect(address)
        channel = Connection(line.detach())
        while True:
            fn, args = pickle.loads(channel.recv_bytes())
            channel.send(fn(*args))


if __name__ == "__main__":
    serve(sys.argv[1])

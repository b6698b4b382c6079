"""A launcher that lets survivors survive, as a scheduler does and torchrun does not. It forks, so it is quick."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import time
from multiprocessing.connection import wait

import torch

from fzero.runtime.serialization import pickling

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fzero", "torch._dynamo", "tests.support.launcher"])

NO_ANSWER = "no answer"


def free_port():
    """Below the range from which the kernel assigns ports, where any socket could take it before rank 0 does."""
    while True:
        port = 20000 + secrets.randbelow(10000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _main(program, environ, dtype, number, pipe):
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    torch.set_num_threads(1)
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    try:
        outcome = pickle.loads(program)(number)
    except BaseException as error:
        outcome = error
    pipe.send_bytes(pickling.dumps(outcome))
    atexit._run_exitfuncs()  # multiprocessing would skip them


def launch(program, ranks, *, environs=None, stuck=(), patience=60):
    """What `program(number)` returned or raised in each process. Those in `stuck` are not waited for."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "CUDA_VISIBLE_DEVICES": ""}
    processes, pipes = [], []
    try:
        for number, own in enumerate(environs or [{}] * ranks):
            environ = {name: str(value) for name, value in (common | {"RANK": number} | own).items()}
            ours, theirs = _context.Pipe(duplex=False)
            arguments = (pickling.dumps(program), environ, torch.get_default_dtype(), number, theirs)
            processes.append(_context.Process(target=_main, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        outcomes, deadline = [NO_ANSWER] * len(pipes), time.monotonic() + patience
        for number in sorted(set(range(len(pipes))) - set(stuck)):
            assert wait([pipes[number]], deadline - time.monotonic()), f"process {number} hangs, after {outcomes}"
            try:
                outcomes[number] = pickle.loads(pipes[number].recv_bytes())
            except EOFError:
                continue
            processes[number].join(10)
            assert processes[number].exitcode == 0, f"process {number} did not end cleanly"
        return outcomes
    finally:
        for process in processes:
            process.kill()
            process.join()

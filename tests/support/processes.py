"""Running programs as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def command_for(*arguments, ranks=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), *map(str, arguments)]


def python(*arguments, ranks=None, timeout=500, **options):
    """Run Python, under torchrun if `ranks` is given."""
    command = command_for(*arguments, ranks=ranks)
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | options.pop("env", {})
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environ, **options)


def output_of(finished):
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-6000:]
    return finished.stdout


def survivors(pids, patience=10):
    """Those of `pids` that are still running after a while."""

    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while (left := list(filter(runs, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left

"""Watching `compile=True` on the ranks."""

import contextlib
import functools

import torch

from fzero.training.params import compiling
from tests.support.meshes import each_rank


def _start(rank, quick):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    rank.real_compiler = compiling.compiler
    if quick:
        compiling.compiler = functools.partial(torch.compile, backend="aot_eager")


def _stop(rank):
    compiling.compiler = rank.real_compiler


def _graphs(rank):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def fresh_compiler(mesh, quick=True):
    """Gives a function that counts the graphs compiled so far. If `quick`, they are traced but become no C++."""
    each_rank(mesh, _start, quick)
    try:
        yield lambda: max(each_rank(mesh, _graphs))
    finally:
        each_rank(mesh, _stop)

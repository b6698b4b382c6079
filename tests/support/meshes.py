"""Meshes that the tests share, since a step costs less than a start."""

import contextlib
import os

import fzero as fz
from fzero.comm import bucketing
from fzero.runtime.mesh import run
from tests.support import strict_backend

LAUNCHED = int(os.environ.get("WORLD_SIZE", 0))

_meshes = {}


def shared_mesh(strict=False, **axes):
    """With `strict`, the mesh takes NCCL's path, on a backend that punishes what NCCL would."""
    key = (strict, *axes.items())
    if key not in _meshes or "closed" in repr(_meshes[key]):
        _meshes[key] = fz.Mesh(**axes, device="cpu", timeout=60)
        if strict:
            run(_meshes[key], "a test", strict_backend.install)
    return _meshes[key]


@contextlib.contextmanager
def bucket_bytes(mesh, size):
    """None leaves it as it is."""

    def resize(size):
        if size is not None and "closed" not in repr(mesh):
            each_rank(mesh, lambda rank: setattr(bucketing, "BUCKET_BYTES", size))

    usual = bucketing.BUCKET_BYTES
    resize(size)
    try:
        yield
    finally:
        resize(size and usual)


def each_rank(mesh, fn, *args):
    """The list of what `fn(rank, *args)` returns on each rank."""
    return run(mesh, "a test", lambda rank, *args: rank.checker.barrier("a test", fn(rank, *args)), *args)

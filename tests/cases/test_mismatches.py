"""Ranks that ask for different collectives all raise, before any data moves."""

import contextlib
import inspect
import re
import time

import pytest
import torch

import fzero as fz
from fzero.runtime.mesh import run
from tests.support import models
from tests.support.checks import assert_gradients_match
from tests.support.meshes import LAUNCHED, each_rank, shared_mesh

pytestmark = pytest.mark.sweep

X = torch.ones(4, 3, dtype=torch.float32)


def line_of(f):
    return f"test_mismatches.py:{inspect.getsourcelines(f)[1]}"


@contextlib.contextmanager
def nothing_moves(mesh):
    """Counts what is handed to the backend, headers apart."""

    def watch(rank):
        rank.moved, launched = [], rank.transport._after
        rank.transport._after = lambda works, *rest: rank.moved.extend(works) or launched(works, *rest)

    run(mesh, "a test", watch)
    try:
        yield
    finally:
        moved = each_rank(mesh, lambda rank: vars(rank.transport).pop("_after") and len(rank.moved))
    assert moved == [0] * mesh.size


# Rank 0's call, the others' call, and what the message says of each.
MISMATCHES = {
    "a2, dtype": (
        lambda: fz.broadcast(torch.tensor([1, 2, 3, 4]), "data"),
        lambda: fz.broadcast(torch.zeros(4, dtype=torch.int32), "data"),
        ("int64", "int32"),
    ),
    "kind": (
        lambda: fz.psum(X, "data"),
        lambda: fz.all_gather(X, "data"),
        ("psum", "all_gather"),
    ),
    "sum and mean": (
        lambda: fz.psum(X, "data"),
        lambda: fz.pmean(X, "data"),
        ("psum", "pmean"),
    ),
    "shape": (
        lambda: fz.psum(X, "data"),
        lambda: fz.psum(X.T, "data"),
        (r"\(4, 3\)", r"\(3, 4\)"),
    ),
    "shape off the joined dimension": (
        lambda: fz.all_gather(X, "data"),
        lambda: fz.all_gather(X[:, :2], "data"),
        (r"\(4, 3\)", r"\(4, 2\)"),
    ),
    "dimension": (
        lambda: fz.reduce_scatter(X, "data"),
        lambda: fz.reduce_scatter(X, "data", dim=1),
        ("dim 0", "dim 1"),
    ),
    "tree": (
        lambda: fz.psum({"a": X}, "data"),
        lambda: fz.psum({"b": X}, "data"),
        ("x.a", "x.b"),
    ),
    "source": (
        lambda: fz.broadcast(X, "data"),
        lambda: fz.broadcast(X, "data", source=1),
        ("from 0", "from 1"),
    ),
    "pairs": (
        lambda: fz.ppermute(X, "data", [(0, 1)]),
        lambda: fz.ppermute(X, "data", [(1, 0)]),
        (r"\(0, 1\)", r"\(1, 0\)"),
    ),
    "order": (
        lambda: (fz.psum(X, "data"), fz.broadcast(X, "data")),
        lambda: (fz.broadcast(X, "data"), fz.psum(X, "data")),
        ("psum", "broadcast"),
    ),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_each_side_is_named_with_its_source_line(mesh, kind):
    first, others, (ours, theirs) = MISMATCHES[kind]
    f = fz.shard_map(lambda: others() if fz.axis_index("data") else first(), mesh, in_specs=(), out_specs=fz.P())
    with nothing_moves(mesh), pytest.raises(fz.MismatchError) as caught:
        f()
    assert re.search(
        rf"rank 0: .*{ours}.*{line_of(first)}\n  ranks? 1\S*: .*{theirs}.*{line_of(others)}", str(caught.value)
    )


@pytest.mark.skipif(LAUNCHED not in (0, 4), reason="needs a mesh of 2 by 2")
def test_another_axis():
    mesh = shared_mesh(replica=2, data=2)
    f = fz.shard_map(
        lambda: fz.psum(X, ["data", "replica"][fz.axis_index("data")]), mesh, in_specs=(), out_specs=fz.P()
    )
    with (
        nothing_moves(mesh),
        pytest.raises(fz.MismatchError, match=r"ranks 0, 2: psum over data.*\n.*1, 3: psum over replica"),
    ):
        f()


def skips_it(h):
    return fz.psum(h.mean(), "data") if fz.axis_index("data") else h.mean()


def skips_its_backward(h):
    total = fz.psum(h.mean(), "data")
    return total if fz.axis_index("data") else h.mean()


def catches_the_error(h):
    with contextlib.suppress(Exception):
        MISMATCHES["a2, dtype"][min(1, fz.axis_index("data"))]()
    return fz.psum(h.mean(), "data")


def runs_backward_in_another_order(h):
    first, second = fz.psum(h.mean(), "data"), fz.psum(h.sum(), "data")
    return first if fz.axis_index("data") else second


@pytest.mark.parametrize("fault", [skips_it, skips_its_backward, catches_the_error, runs_backward_in_another_order])
def test_in_a_step_all_raise_promptly_and_training_goes_on(mesh, stage, fault):
    def loss_fn(params, batch):
        return fault(models.forward(params, batch["x"]))

    params, batch = models.mlp(), models.regression()
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage)
    state, start = trainer.init(params), time.monotonic()
    with pytest.raises(fz.MismatchError, match=r"rank 0: .*\n  ranks? 1.*test_mismatches.py:\d+"):
        trainer.step(state, batch)
    assert time.monotonic() - start < 2
    assert_gradients_match(models.mse, params, batch, mesh, stage=stage)

"""torch.distributed's own collectives in a loss give the right value, or raise at once and name fz.psum."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable

import fzero as fz
from tests.support.checks import assert_close
from tests.support.launcher import launch


def all_reduce(x):
    dist.all_reduce(x)
    return x.sum()


def all_gather(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(3)], x)
    return sum(parts).sum()


def gather_objects(x):
    dist.all_gather_object(parts := [None] * 3, x.tolist())
    return torch.tensor(parts).sum()


def all_to_all(x):
    dist.all_to_all_single(arrived := torch.empty(3), x.repeat(3))
    return arrived.sum()


def functional(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD).wait().sum()


def after_a_barrier(x):
    dist.barrier()
    return fz.psum(x, "data").sum()


WAYS = [all_reduce, all_gather, gather_objects, all_to_all, functional, after_a_barrier]


def gradients(loss_fn, mesh, batch, stage=3):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage)
    state = trainer.init([torch.ones(2), torch.ones(2)])
    return [fz.unshard(trainer.gradients(state, batch)[2]) for _ in range(2)][-1]  # the second prefetches


@pytest.mark.sweep
@pytest.mark.parametrize("total_of", WAYS)
def test_after_a_branch(mesh, stage, total_of):
    def loss_fn(p, x):
        loss = p[0].sum() + (p[1].sum() if x[0] > 1 else 0)
        return loss * total_of(x.clone())

    assert_close(gradients(loss_fn, mesh, torch.arange(3.0), stage), [torch.full((2,), 3.0), torch.ones(2)])


@pytest.mark.filterwarnings("ignore:torch.distributed.nn.functional")
def test_torchs_differentiable_all_reduce(mesh):
    def loss_fn(p, x):
        return differentiable.all_reduce((p[0] * x).sum()) * x[0]

    assert_close(gradients(loss_fn, mesh, torch.arange(3.0))[0], torch.full((2,), 3.0))


@pytest.mark.parametrize(
    ("rows", "loss_fn"),
    [
        (2, lambda p, x: p[0].sum() * all_reduce(x.clone())),
        (3, lambda p, x: p[0].sum() * (all_reduce(x.clone()) if x[0] else 1)),
        (4, lambda p, x: p[0].sum() * all_reduce(x.clone())),
        (3, lambda p, x: dist.send(x, 0) if x[0] else dist.recv(x.clone(), 1)),
    ],
    ids=["a rank has no rows", "a rank skips it", "shapes differ", "point to point"],
)
def test_one_that_cannot_end_is_refused_at_once(mesh, rows, loss_fn):
    began = time.monotonic()
    with pytest.raises((fz.MismatchError, fz.UsageError), match=r"(?s)torch\.distributed.*fz\.psum"):
        gradients(loss_fn, mesh, torch.arange(float(rows)))
    assert time.monotonic() - began < 20  # the timeout is 60
    assert_close(gradients(lambda p, x: p[0].sum(), mesh, torch.ones(3))[0], torch.ones(2))


def test_a_rank_that_raises_frees_those_in_one(mesh):
    with pytest.raises(fz.RankError, match="ZeroDivisionError"):
        gradients(lambda p, x: all_reduce(x / (1 / int(x[0]))), mesh, torch.arange(3.0))


def test_between_calls_nothing_changes():
    def program(number):
        with fz.Mesh(device="cpu"):
            pair = dist.new_group([0, 1])
            if number < 2:
                dist.all_reduce(total := torch.ones(()), group=pair)
                return total.item()

    assert launch(program, 3) == [2, 2, None]

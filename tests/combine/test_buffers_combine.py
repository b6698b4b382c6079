"""Buffers combine over the ranks as `buffers=` says. A count is never averaged."""

import math

import pytest
import torch
from torch import nn

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

UPDATES = {
    "tokens": (torch.zeros(3, dtype=torch.long), "sum", lambda old, x: old + torch.bincount(x.argmax(1), minlength=3)),
    "seen": (torch.tensor(5), "sum", lambda old, x: old + len(x)),
    "total": (torch.ones(3).double(), "sum", lambda old, x: old + x.sum(0)),
    "high": (torch.full((3,), -math.inf).double(), "max", lambda old, x: old.maximum(x.amax(0))),
    "low": (torch.ones(3).double(), "min", lambda old, x: old.minimum(x.amin(0))),
    "first": (torch.tensor(1000), "min", lambda old, x: old.minimum((x * 100).long().min())),
    "used": (torch.zeros(3, dtype=torch.bool), "max", lambda old, x: old | (x > 1).any(0)),
}


def updating(updates):
    def loss_fn(params, x):
        for name, update in updates.items():
            params[name].copy_(update(params[name], x))
        return (params["w"] * x).mean()

    return loss_fn


def after_a_step(buffers, updates, x, mesh, /, **options):
    trainer = fz.zero(updating(updates), fz.optim.sgd(), mesh, **options)
    state = trainer.init({"w": torch.ones(3)} | {name: nn.Buffer(old.clone()) for name, old in buffers.items()})
    params = fz.unshard(trainer.step(state, x)[0].params)
    return {name: params[name] for name in buffers}


@pytest.mark.sweep
@pytest.mark.parametrize("rows", [7, 1])
@pytest.mark.parametrize("microbatches", [2, 1])
@pytest.mark.parametrize("axes", [{"data": 3}, {"replica": 2, "data": 2}], ids=str)
def test_declared_buffers_are_the_whole_batchs(axes, microbatches, rows):
    x = torch.randn(rows, 3)
    buffers, ways, updates = ({name: each[part] for name, each in UPDATES.items()} for part in range(3))
    result = after_a_step(buffers, updates, x, shared_mesh(True, **axes), buffers=ways, microbatches=microbatches)
    assert_close(result, {name: update(buffers[name], x) for name, update in updates.items()})


@pytest.mark.parametrize("name", UPDATES)
def test_an_undeclared_one_is_refused_by_name(mesh, name):
    old, way, update = UPDATES[name]
    with pytest.raises(fz.UsageError, match=rf"buffer {name} .*buffers=.*'{way}'"):
        after_a_step({name: old}, {name: update}, torch.randn(12, 3), mesh)


def test_a_mean_weighs_the_ranks_by_their_rows(mesh):
    x = torch.randn(7, 3)
    result = after_a_step({"centre": torch.ones(3)}, {"centre": lambda old, x: 0.9 * old + 0.1 * x.mean(0)}, x, mesh)
    assert_close(result["centre"], 0.9 + 0.1 * x.mean(0))


def test_a_count_of_calls_is_not_refused_when_ranks_have_more_and_fewer(mesh):
    result = after_a_step(
        {"calls": torch.tensor(0)}, {"calls": lambda n, x: n + 1}, torch.ones(5, 3), mesh, microbatches=2
    )
    assert result["calls"] == 2


def test_a_microbatch_of_weight_0_still_adds_to_a_count(mesh):
    def loss_fn(params, x):
        params["seen"] += len(x)
        return fz.Loss((params["w"] * x).mean(), weight=x.sum())

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, buffers={"s*": "sum", "*": "max"})
    state = trainer.init({"w": torch.ones(()), "seen": nn.Buffer(torch.tensor(0))})
    assert_equal(fz.unshard(trainer.step(state, torch.tensor([0.0, 1, 0]))[0].params["seen"]), torch.tensor(3))


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ("sum", "buffers must map globs"),
        ({"flag": "add"}, "buffers must map globs"),
        ({"w": "sum"}, r"match no buffer:\n  'w'\n.*\['flag'\]"),
        ({"flag": "sum"}, "flag: torch.bool has no sum"),
    ],
)
def test_bad_input(mesh, buffers, message):
    with pytest.raises(fz.UsageError, match=message):
        after_a_step({"flag": torch.tensor(False)}, {}, torch.ones(3, 3), mesh, buffers=buffers)

"""`microbatch_size`: the same microbatches, with the same random numbers, on any mesh."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch
from tests.support.meshes import shared_mesh


def batch_norm_model(*more):
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), *more, nn.Linear(5, 1))


def trained(model, mesh, batches, **options):
    params, apply = fz.functional(model)
    trainer = fz.zero(lambda p, x: apply(p, x).square().mean(), fz.optim.sgd(0.1), mesh, **options)
    state = trainer.init(params)
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return {name: leaf.data for name, leaf in fz.unshard(state.params).items()}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("ranks", [1, 3])
def test_batch_norm_equals_plain_torch_on_each_microbatch(ranks, stage):
    model, batch = batch_norm_model(), torch.randn(14, 3)
    actual = trained(model, shared_mesh(data=ranks), [batch], microbatch_size=4, stage=stage)

    expected = {name: torch.zeros_like(leaf, dtype=torch.float64) for name, leaf in model.state_dict().items()}
    for rows in batch.split(4):  # SGD is linear, so the mean of these steps is the step on their mean
        own = copy.deepcopy(model)
        own(rows).square().mean().backward()
        torch.optim.SGD(own.parameters(), 0.1).step()
        for name, leaf in own.state_dict().items():
            expected[name] += leaf * len(rows) / len(batch)
    assert_close(actual, expected, check_dtype=False)


def test_dropout_gives_the_same_run_on_any_mesh(mesh):
    model, batches = batch_norm_model(nn.Dropout(0.5)), torch.randn(2, 10, 3)
    alone = trained(model, shared_mesh(data=1), batches, microbatch_size=2)
    assert_close(trained(model, mesh, batches, microbatch_size=2), alone)
    assert not torch.allclose(trained(model, mesh, batches, microbatch_size=2, seed=1)["0.weight"], alone["0.weight"])


def test_each_microbatch_and_step_has_its_own_random_numbers(mesh):
    def loss_fn(w, x):
        return fz.Loss((w * x).mean(), aux=torch.rand(len(x)) + np.random.rand())

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, microbatch_size=1)
    state, first = trainer.step(trainer.init(torch.ones(())), torch.ones(7))
    assert len(torch.cat([first.aux, trainer.step(state, torch.ones(7))[1].aux]).unique()) == 14


def test_results_come_in_the_order_of_the_batch(mesh):
    w, x = fz.shard(torch.tensor(2.0), fz.P(), mesh), torch.arange(11.0)

    def fn(w, x):
        return {"rows": w * x, "sizes": torch.full((len(x),), len(x))}

    expected = {"rows": 2 * x, "sizes": torch.tensor([2] * 10 + [1])}
    assert_equal(fz.evaluate(fn, microbatch_size=2)(w, x), expected)
    differentiate = fz.value_and_grad(
        lambda w, x: fz.Loss((w * x).mean(), aux=fn(w, x)), has_aux=True, microbatch_size=2
    )
    assert_equal(differentiate(w, x)[0][1], expected)
    packs = fz.microbatches([x[:1], x[:0], x[1:4], x[4:6], x[6:7], x[7:]])
    assert_equal(fz.evaluate(fn, microbatch_size=2)(w, packs)["sizes"], torch.tensor([1, 3, 3, 3, 2, 2, 1, 4, 4, 4, 4]))


def test_the_derivatives_take_it(mesh):
    def spread(w, x):  # of a microbatch as a whole
        return (w**2 * x).var(correction=0)

    w, x = torch.tensor(1.5), torch.randn(9)
    variance = torch.stack([rows.var(correction=0) for rows in x.split(3)]).mean()
    sharded, one = fz.shard(w, fz.P(), shared_mesh(data=2)), torch.ones(())
    assert_close(fz.jvp(spread, microbatch_size=3)(sharded, one, x)[1], 4 * w**3 * variance)
    assert_close(fz.unshard(fz.hvp(spread, microbatch_size=3)(sharded, one, x)), 12 * w**2 * variance)


@pytest.mark.parametrize("options", [{"microbatch_size": 2}, {"microbatch_size": 2, "bitwise": True}, {}], ids=str)
def test_buffers_combine_over_the_microbatches_and_not_over_idle_ranks(mesh, options):
    def loss_fn(p, x):
        p["seen"] += len(x)
        p["total"] += x.sum()
        p["highest"].copy_(x.max())
        p["lowest"].copy_(x.min())
        return (p["w"] * x).mean()

    params = {"w": torch.ones(()), "seen": nn.Buffer(torch.tensor(5)), "total": nn.Buffer(torch.tensor(0.5))}
    params |= {"highest": nn.Buffer(torch.tensor(99.0)), "lowest": nn.Buffer(torch.tensor(-99.0))}
    ways = {"seen": "sum", "total": "sum", "highest": "max", "lowest": "min"}
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, buffers=ways, **options)
    for x in (torch.tensor([1.0, 2.0]), torch.arange(9.0)):
        new = fz.unshard(trainer.step(trainer.init(params), x)[0].params)
        assert [new[name].item() for name in ways] == [5 + len(x), 0.5 + x.sum(), x.max(), x.min()]


def test_a_count_in_a_buffer_is_refused_on_one_rank_too():
    def loss_fn(p, x):
        p["seen"] += (x > 0).sum()
        return (p["w"] * x).mean()

    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=1), microbatch_size=2)
    state = trainer.init({"w": torch.ones(()), "seen": nn.Buffer(torch.tensor(0))})
    with pytest.raises(fz.UsageError, match="seen"):
        trainer.step(state, torch.tensor([1.0, 1.0, 1.0, -1.0]))


def test_bad_input(mesh):
    with pytest.raises(fz.UsageError, match="Give only one"):
        fz.zero(torch.sum, fz.optim.sgd(), mesh, microbatches=1, microbatch_size=2)
    with pytest.raises(fz.UsageError, match="microbatch_size"):
        fz.zero(torch.sum, fz.optim.sgd(), mesh, microbatch_size=0)


def test_assert_equivalent_follows_it():
    params, apply = fz.functional(batch_norm_model(nn.Dropout(0.5)))
    options = {"ranks": 2, "stages": 3, "by_piece": True, "microbatch_size": 3}
    fz.testing.assert_equivalent(lambda p, x: apply(p, x).square().mean(), params, torch.randn(9, 3), **options)


def test_autotune_keeps_it():
    loss_fn, mesh = lambda w, x: (x @ w).tanh().mean(), fz.Mesh.abstract(data=2)
    fixed = {"microbatch_size": 4, "bitwise": True, "stage": 3, "offload": None, "remat": False, "keep_gathered": 0}
    options = fz.autotune(loss_fn, fz.optim.sgd(), mesh, torch.ones(4, 9), torch.ones(64, 4), memory="1GB", **fixed)
    assert options == fixed and options.plan.microbatch_rows == 4


def noisy_loss(w, batch):
    assert len(batch["names"]) == len(batch["boxes"]) == len(batch["array"]) == len(batch["x"])
    spread = (F.dropout(batch["x"]) @ w).exp().sum().log()  # of a microbatch as a whole
    return fz.Loss(spread.mean(), weight=len(batch["x"]), aux=[*map(int, batch["names"])])


def steps_on(mesh, batches):
    trainer = fz.zero(noisy_loss, fz.optim.adamw(0.1), mesh, microbatch_size=3, bitwise=True)
    state, seen = trainer.init(torch.arange(4.0)), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        seen.append(metrics.loss)
    return fz.unshard(state.params), seen


def rows_from(start, stop):
    x = torch.arange(start, stop)[:, None] * torch.tensor([0.1, -0.2, 0.3, 0.05])
    return {"x": x, "names": list(map(str, range(start, stop))), "boxes": fz.rows(list(x)), "array": x.numpy()}


def ragged_collate(examples):
    longest = max(examples) % 3 + 1
    return rows_from(0, len(examples)) | {
        "x": torch.rand(len(examples), longest, 4).sum(1),
        "pad": torch.ones(len(examples), longest),
    }


def test_the_rows_of_launched_processes_are_dealt_out_like_a_global_batch():
    cuts = [[0, 1, 2, 11], [0, 7, 7, 10], [0, 4, 8, 12]]

    def loaded(mesh, **options):
        return fz.loader(range(17), mesh, 10, epochs=1, collate_fn=ragged_collate, **options)

    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            own = [rows_from(each[number], each[number + 1]) for each in cuts]
            own = [fz.local(rows if rows["names"] else fz.microbatches([])) for rows in own]
            with pytest.raises(
                fz.UsageError, match=r"(?s)shapes differ.*pad: \[\d\].*Give fz.loader the microbatch_size"
            ):
                steps_on(mesh, loaded(mesh, shuffle=False))
            return steps_on(mesh, own), steps_on(mesh, loaded(mesh, microbatch_size=3))

    mesh = shared_mesh(data=1)
    expected = (
        steps_on(mesh, [rows_from(0, each[-1]) for each in cuts]),
        steps_on(mesh, loaded(mesh, microbatch_size=3)),
    )
    for outcome in launch(program, 3):
        assert_equal(outcome, expected)


@pytest.mark.long
def test_launched_batches_with_other_strides_or_with_leaves_that_have_no_rows():
    def run(mesh):
        x = torch.arange(60.0).sin().view(5, 3, 4).permute(1, 2, 0)
        trainer = fz.zero(
            lambda w, x: (F.dropout(x) @ w).exp().mean(), fz.optim.sgd(0.1), mesh, microbatch_size=2, bitwise=True
        )
        return fz.unshard(trainer.step(trainer.init(torch.ones(5)), x)[0].params)

    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            w = fz.shard(torch.ones(()), fz.P(), mesh)
            scaled = fz.evaluate(lambda w, batch: w * batch["x"] * batch["gain"], microbatch_size=2)
            assert_equal(scaled(w, fz.local({"x": torch.ones(3), "gain": 2.0})), torch.full([6], 2.0))
            for kind in (float, np.float32, torch.tensor):  # a microbatch of both processes' rows has no one gain
                with pytest.raises(fz.UsageError, match=r"(?s)differ between them.*gain"):
                    scaled(w, fz.local({"x": torch.ones(3), "gain": kind(number + 1.0)}))
            return run(mesh)

    assert_equal(launch(program, 2), [run(shared_mesh(data=1))] * 2)

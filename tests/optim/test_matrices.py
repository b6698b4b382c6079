"""Optimizers that need whole leaves, and settings for some leaves only."""

import collections
import os

import numpy as np
import pytest
import torch

import fzero as fz
from tests.support import optimizers
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


def parameters():
    return {"tall": torch.randn(7, 5), "wide": torch.randn(2, 9), "head.w": torch.randn(3, 3), "norm": torch.randn(4)}


def check(mesh, optimizer, make_oracles, **options):
    params = parameters()
    leaves = {name: leaf.clone() for name, leaf in params.items()}
    oracles, trainer = make_oracles(leaves), fz.zero(print, optimizer, mesh, **options)
    state = trainer.init(params)
    for _ in range(3):
        for leaf in leaves.values():
            leaf.grad = torch.randn_like(leaf)
        state, _ = trainer.apply_gradients(state, {name: leaf.grad for name, leaf in leaves.items()})
        for oracle in oracles:
            oracle.step()
    assert_close(fz.unshard(state.params), leaves)


def pick(leaves, *names):
    return [leaves[name] for name in names]


WHOLE = {
    "muon": (
        fz.optim.muon(0.1),
        lambda x: [
            torch.optim.Muon(pick(x, "tall", "wide", "head.w"), 0.1),
            torch.optim.AdamW([x["norm"]], 0.1, weight_decay=0.1),
        ],
    ),
    "muon with options": (
        fz.optim.muon(
            0.1,
            0.0,
            0.5,
            False,
            ns_steps=3,
            adjust_lr_fn="match_rms_adamw",
            mask=["tall", "wide"],
            rest=fz.optim.sgd(0.2),
        ),
        lambda x: [
            torch.optim.Muon(pick(x, "tall", "wide"), 0.1, 0.0, 0.5, False, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
            torch.optim.SGD(pick(x, "head.w", "norm"), 0.2),
        ],
    ),
    "lamb": (fz.optim.lamb(0.1), lambda x: [optimizers.Lamb(x.values(), lr=0.1, eps=1e-6, weight_decay=0)]),
    "adafactor": (fz.optim.adafactor(0.1), lambda x: [torch.optim.Adafactor(x.values(), 0.1)]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_optimizer_gives_its_unsharded_result(mesh, stage, name):
    check(mesh, *WHOLE[name], stage=stage)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", WHOLE)
def test_an_optimizer_gives_its_unsharded_result_on_two_axes_with_any_specs(name):
    specs = {"tall": fz.P("model", "data"), "wide": fz.P(None, "data"), "head.w": fz.P(), "norm": fz.P("model")}
    check(shared_mesh(True, data=2, model=2), *WHOLE[name], specs=specs)


@pytest.mark.parametrize("mask", [["tall", "wide", "head.*"], lambda path, leaf: leaf.ndim > 1 and len(leaf) > 1])
@pytest.mark.parametrize("fused", [True, False])
def test_no_decay_on_norms(mesh, mask, fused):
    def oracle(x):
        groups = [{"params": pick(x, "tall", "wide", "head.w")}, {"params": [x["norm"]], "weight_decay": 0}]
        return [torch.optim.AdamW(groups, 0.1, weight_decay=0.5)]

    optimizer = fz.optim.adamw(0.1, weight_decay=0.5, mask=mask)
    check(mesh, optimizer if fused else fz.optim.chain(optimizer), oracle)


def test_another_rate_for_the_head(mesh):
    optimizer = fz.optim.partition(
        {"head": fz.optim.adamw(0.5), "body": fz.optim.sgd(0.1, 0.9)}, {"head.*": "head", "*": "body"}
    )
    check(
        mesh,
        optimizer,
        lambda x: [torch.optim.AdamW([x["head.w"]], 0.5), torch.optim.SGD(pick(x, "tall", "wide", "norm"), 0.1, 0.9)],
    )


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (fz.optim.muon(mask="haed.*"), "mask has patterns that match no leaf"),
        (fz.optim.Transform(lambda p: 1 / len(p["tall"]), print, elementwise=True), "depends on the shape"),
        (fz.optim.adamw(mask="haed.*"), "mask has patterns that match no leaf"),
        (fz.optim.partition({"a": fz.optim.sgd()}, {"head.*": "a"}), "no transform.*\n  norm: label None"),
        (fz.optim.partition({"a": fz.optim.sgd()}, {"haed.*": "a", "*": "a"}), "param_labels has patterns"),
    ],
)
def test_what_init_refuses(mesh, optimizer, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.zero(print, optimizer, mesh).init(parameters())


def test_each_leaf_is_worked_on_once_and_the_ranks_share_the_work(mesh, stage, tmp_path):
    def update(grad, state, param):
        with open(tmp_path / "log", "a") as log:
            print(os.getpid(), grad.shape[0], file=log)
        return grad, None

    params = [torch.ones(rows, 4) for rows in range(10, 16)]
    trainer = fz.zero(print, fz.optim.per_leaf(lambda param: None, update), mesh, stage=stage)
    trainer.apply_gradients(trainer.init(params), params)
    pids, rows = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert sorted(map(int, rows)) == list(range(10, 16))
    assert list(collections.Counter(pids).values()) == [2, 2, 2]


@pytest.mark.parametrize("per_leaf", [False, True])
def test_an_optimizers_noise_is_the_same_on_any_mesh_and_new_at_each_step(per_leaf):
    def update(grad, state, param):
        return torch.randn_like(grad), state

    def moves(ranks, stage):
        optimizer = (fz.optim.per_leaf if per_leaf else fz.optim.Transform)(lambda param: (), update)
        trainer = fz.zero(print, optimizer, shared_mesh(data=ranks), stage=stage)
        state = trainer.init(torch.zeros(5))
        return [fz.unshard(trainer.apply_gradients(state.replace(step=n), torch.ones(5))[0].params) for n in (0, 1)]

    first, second = moves(1, 0)
    assert_equal([moves(2, 0), moves(3, 3)], [[first, second]] * 2)
    assert not torch.equal(first, second)


OUTSIDE = torch.arange(2.0)
LIES = {
    "norm": lambda g: g / g.norm(),
    "mean": lambda g: g - g.mean(0),
    "mean of a copy": lambda g: g - (g * 2).clone().mean(),
    "foreach norm": lambda g: g / torch.nn.utils.get_total_norm([g]),
    "item": lambda g: g * g[0, 0].item(),
    "any": lambda g: g if (g > 9).any() else -g,
    "equal": lambda g: g if torch.equal(g, g.abs()) else -g,
    "matmul": lambda g: g @ (g.T @ g),
    "cumsum": lambda g: g.cumsum(0),
    "roll": lambda g: g.roll(1, 0),
    "numpy": lambda g: g / float(np.linalg.norm(g.numpy())),
    "tolist": lambda g: g / max(map(max, g.tolist())),
    "numel": lambda g: g / g.numel() ** 0.5,
    "rows": lambda g: g if len(g) > 4 else g * 2,
    "noise": lambda g: g + torch.randn_like(g),
    "noise by shape": lambda g: g + torch.randn(g.shape),
    "positions": lambda g: g * torch.arange(len(g))[:, None],
    "a closed-over tensor": lambda g: g * OUTSIDE[:, None],
}
TRUTHS = {
    "arithmetic": lambda g: torch.where(g > 0, g.abs().sqrt(), g.clamp(-1, 1)).float().double() * torch.tensor(2.0),
    "in place": lambda g: g.mul_(2).addcmul_(g.clone(), torch.ones_like(g)).masked_fill_(g.isnan(), 0),
    "foreach": lambda g: torch._foreach_add(torch._foreach_mul([g], 2), [g])[0],
    "a look at the shape": lambda g: g + torch.zeros(g.shape) if g.ndim > 1 and g.numel() else -g,
    "the columns": lambda g: g / g.shape[1],
}


def elementwise_step(mesh, f):
    optimizer = fz.optim.Transform(lambda p: (), lambda g, state, p: (f(g), state), elementwise=True)
    trainer = fz.zero(print, optimizer, mesh)
    return fz.unshard(
        trainer.apply_gradients(trainer.init(torch.zeros(6, 3)), torch.arange(18.0).view(6, 3) - 4)[0].params
    )


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", LIES)
def test_a_false_claim_to_be_elementwise_is_refused(mesh, name):
    with pytest.raises(fz.UsageError, match=r"declared elementwise, but .*per_leaf"):
        elementwise_step(mesh, LIES[name])


@pytest.mark.parametrize("name", TRUTHS)
def test_a_true_one_is_not(mesh, name):
    assert_close(elementwise_step(mesh, TRUTHS[name]), TRUTHS[name](torch.arange(18.0).view(6, 3) - 4))


def test_averages(mesh):
    optimizer = fz.optim.chain(fz.optim.ema(0.5), fz.optim.sgd(1.0), fz.optim.params_ema(0.75))
    trainer = fz.zero(print, optimizer, mesh, frozen="frozen")
    state = trainer.init({"w": (w := torch.zeros(4)), "tied": w, "frozen": torch.ones(4)})
    for gradient in (3.0, 6.0):  # debiased means of 3 and 5, so weights of -3 and -8
        state, _ = trainer.apply_gradients(state, dict.fromkeys(["w", "tied"], torch.full((4,), gradient)))
    averaged = fz.unshard(fz.optim.averaged_params(state.params, state.opt_state))
    assert averaged["w"] is averaged["tied"]
    assert_close((averaged["w"], averaged["frozen"]), (torch.full((4,), 0.75 * -0.75 + 0.25 * -8), torch.ones(4)))


@pytest.mark.parametrize(
    "optimizer", [fz.optim.adamw(), fz.optim.adafactor(), fz.optim.muon()], ids=["adamw", "adafactor", "muon"]
)
@pytest.mark.parametrize(("before", "after"), [("tall", None), (None, "tall")])
def test_a_change_of_the_frozen_set_raises(mesh, optimizer, before, after):
    state = fz.zero(print, optimizer, mesh, frozen=before).init(params := parameters())
    with pytest.raises(fz.UsageError, match=r"(?s)tall.*trainer.init"):
        fz.zero(print, optimizer, mesh, frozen=after).apply_gradients(state, params)


def test_the_frozen_set_may_change_if_the_optimizer_keeps_nothing(mesh):
    state = fz.zero(print, fz.optim.sgd(1.0), mesh, frozen="tall").init(params := parameters())
    after = fz.unshard(fz.zero(print, fz.optim.sgd(1.0), mesh, frozen="wide").apply_gradients(state, params)[0].params)
    assert [name for name in params if after[name].any()] == ["wide"]


def test_an_abstract_state_of_whole_leaf_optimizers(mesh):
    state = fz.zero(print, fz.optim.adafactor(), mesh).init(torch.empty(10**6, 10**5, device="meta"))
    assert [leaf.shape for leaf in state.opt_state.squares] == [(10**6, 1), (1, 10**5)]

"""torch.optim is the oracle."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler

import fzero as fz
from tests.support import optimizers
from tests.support.checks import assert_close, assert_equal

pytestmark = pytest.mark.sweep

ORACLES = {
    fz.optim.sgd: torch.optim.SGD,
    fz.optim.adam: torch.optim.Adam,
    fz.optim.adamw: torch.optim.AdamW,
    fz.optim.adafactor: torch.optim.Adafactor,
}
SETTINGS = [
    *((recipe, {}) for recipe in ORACLES),
    (fz.optim.sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    (fz.optim.adafactor, {"beta2_decay": -0.5, "eps": (1e-3, 0.9), "d": 1.5, "weight_decay": 0.3}),
    (fz.optim.lion, {"betas": (0.6, 0.8), "weight_decay": 0.3}),
    (fz.optim.lamb, {"betas": (0.6, 0.8), "eps": 0.1, "weight_decay": 0.3}),
    (fz.optim.sgd, {"momentum": 0.5, "nesterov": True}),
    (fz.optim.adam, {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
    (fz.optim.adamw, {"betas": (0.0, 0.8), "eps": 0.1, "weight_decay": 0.3}),
]


@pytest.mark.parametrize("scheduled", [False, True], ids=["constant", "scheduled"])
@pytest.mark.parametrize(("recipe", "options"), SETTINGS)
def test_plain_and_sharded_updates_equal_torchs(mesh, recipe, options, scheduled):
    def rate(count):
        return 0.1 / (1 + count * scheduled)

    params = {"w": torch.randn(7, 5), "stack": torch.randn(2, 3, 4), "b": torch.randn(2), "scale": torch.randn(())}
    leaves = {name: leaf.clone() for name, leaf in params.items()}
    oracle = (ORACLES | {fz.optim.lion: optimizers.Lion, fz.optim.lamb: optimizers.Lamb})[recipe](
        leaves.values(), lr=1.0, **options
    )
    scheduler = lr_scheduler.LambdaLR(oracle, rate)
    optimizer = recipe(rate if scheduled else 0.1, **options)
    trainer = fz.zero(print, optimizer, mesh)
    opt_state, state = optimizer.init(params), trainer.init(params)
    for _ in range(5):
        grads = {name: torch.randn_like(leaf) for name, leaf in params.items()}
        given = grads, opt_state, params
        before = fz.tree.map_leaves(lambda x: torch.as_tensor(x).clone(), given)
        updates, opt_state = optimizer.update(*given)
        assert_equal(fz.tree.map_leaves(torch.as_tensor, given), before)
        params = fz.optim.apply_updates(params, updates)
        state, _ = trainer.apply_gradients(state, grads)
        for name, leaf in leaves.items():
            leaf.grad = grads[name]
        oracle.step()
        scheduler.step()
    assert_close((params, fz.unshard(state.params)), (leaves, leaves))


@pytest.mark.parametrize("recipe", [*ORACLES, fz.optim.muon])
def test_defaults_are_torchs(recipe):
    theirs = inspect.signature(ORACLES.get(recipe, torch.optim.Muon)).parameters
    ours = inspect.signature(recipe).parameters
    assert {name: ours[name].default for name in ours} == {
        name: None if name in ("mask", "rest", "lr_scale") else theirs[name].default for name in ours
    }


def test_a_chain_of_parts_is_the_recipe(mesh):
    parts = fz.optim.scale_by_adam(), fz.optim.add_decayed_weights(0.01), fz.optim.scale(-0.1)
    results = []
    for optimizer in (fz.optim.chain(*parts), fz.optim.adamw(0.1)):
        trainer = fz.zero(lambda w, x: (w * x).sin().mean(), optimizer, mesh, clip_norm=0.1)
        state = trainer.init(torch.arange(5.0))
        for _ in range(3):
            state, _ = trainer.step(state, torch.ones(3, 5))
        results.append(fz.unshard(state.params))
    assert_close(*results)


@pytest.mark.parametrize(
    ("schedule", "oracle"),
    [
        (fz.optim.linear_schedule(0.25, 1.0, 6), lambda o: lr_scheduler.LinearLR(o, 0.25, 1.0, 6)),
        (fz.optim.cosine_decay_schedule(1.0, 9, 0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 0.1)),
        (
            fz.optim.warmup_cosine_decay_schedule(0.5, 1.0, 3, 9, 0.1),
            lambda o: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o, 0.5, 1.0, 3), lr_scheduler.CosineAnnealingLR(o, 6, 0.1)], [3]
            ),
        ),
    ],
)
def test_schedules_equal_torchs(schedule, oracle):
    scheduler = oracle(optimizer := torch.optim.SGD([torch.zeros(1)], lr=1.0))
    for count in range(10):
        assert_close(schedule(count), scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fz.optim.sgd(-1), "lr must be"),
        (lambda: fz.optim.adamw("3e-4"), "lr must be"),
        (lambda: fz.optim.adamw([torch.ones(1)]), "lr must be"),
        (lambda: fz.optim.sgd(nesterov=True), "needs a momentum"),
        (lambda: fz.optim.adam(betas=0.9), "must be a pair"),
        (lambda: fz.optim.adam(betas=(0.9, 1)), "second beta"),
        (lambda: fz.optim.adamw(weight_decay=-1), "weight_decay"),
        (lambda: fz.optim.chain([fz.optim.sgd()]), "Each argument of chain"),
        (lambda: fz.optim.warmup_cosine_decay_schedule(0, 1, 5, 5), "includes the warm-up"),
    ],
)
def test_bad_hyperparameters(make, message):
    with pytest.raises(fz.UsageError, match=message):
        make()


def test_a_schedule_that_fails_leaves_a_donated_state_whole(mesh):
    trainer = fz.zero(lambda w, x: w.sum(), fz.optim.adamw(lambda count: float("nan")), mesh, donate=True)
    state = trainer.init(torch.ones(3))
    with pytest.raises(fz.UsageError, match="rate at update 0"):
        trainer.step(state, torch.ones(3))
    assert_equal(fz.unshard(state.params), torch.ones(3))


@pytest.mark.parametrize("inner", [fz.optim.add_decayed_weights(0.1), fz.optim.from_torch(torch.optim.SGD, 0.1)])
def test_a_mask_may_leave_out_the_only_leaf(inner):
    optimizer, w, grad = fz.optim.masked(inner, lambda path, leaf: False), torch.ones(2), torch.tensor([3.0, 4.0])
    assert optimizer.update(grad, optimizer.init(w), w)[0].tolist() == [3, 4]

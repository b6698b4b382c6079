"""What people do to optimizers: rates for each layer, scheduled decay, gradual unfreezing, and rates set by hand."""

import functools

import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import optimizers
from tests.support.meshes import shared_mesh

SHAPES = {"a": (5, 4), "b": (4, 4), "c": (4, 3)}
# Muon works in bfloat16, where the last bit of a gradient may change a rounding.
RECIPES = {
    "adamw": (fz.optim.adamw, torch.optim.AdamW, {"eps": 1e-4}, 1e-10),
    "adafactor": (fz.optim.adafactor, torch.optim.Adafactor, {}, 1e-7),
    "sgd": (fz.optim.sgd, torch.optim.SGD, {"momentum": 0.9}, 1e-10),
    "from_torch": (functools.partial(fz.optim.from_torch, torch.optim.NAdam), torch.optim.NAdam, {"eps": 1e-4}, 1e-10),
    "adam": (fz.optim.adam, torch.optim.Adam, {"eps": 1e-4}, 1e-10),
    "lion": (fz.optim.lion, optimizers.Lion, {}, 1e-10),
    "lamb": (fz.optim.lamb, optimizers.Lamb, {"eps": 1e-4}, 1e-10),
    "muon": (fz.optim.muon, torch.optim.Muon, {}, 2e-3),
}
FORMS = {
    "as it is": lambda optimizer: optimizer,
    "chained": fz.optim.chain,
    "whole": lambda optimizer: fz.optim.Transform(optimizer.init, optimizer.update),
    "partitioned": lambda optimizer: fz.optim.partition({0: optimizer, 1: optimizer}, {"a": 0, "*": 1}),
    "partitioned and whole": lambda optimizer: FORMS["whole"](FORMS["partitioned"](optimizer)),
}


def first_params():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def batch_at(step):
    return torch.randn(6, 5, generator=torch.Generator().manual_seed(step))


def loss_fn(params, x):
    return (torch.tanh(torch.tanh(x @ params["a"]) @ params["b"]) @ params["c"]).square().mean()


def rate(count):
    return 0.02 * (1 + count)


def decay(count):
    return 0.5 / (1 + count)


class OneDevice:
    def __init__(self, cls, options, factors={}):  # noqa: B006
        self.params, self.factors = {name: nn.Parameter(x) for name, x in first_params().items()}, factors
        self.optimizer = cls([{"params": [p]} for p in self.params.values()], lr=1.0, weight_decay=1.0, **options)

    def step(self, step, frozen=()):
        for (name, param), group in zip(self.params.items(), self.optimizer.param_groups, strict=True):
            param.requires_grad_(name not in frozen)
            group.update(lr=rate(step) * self.factors.get(name, 1), weight_decay=decay(step))
        self.optimizer.zero_grad()
        loss_fn(self.params, batch_at(step)).backward()
        self.optimizer.step()

    def assert_equals(self, state, bound):
        expected = {name: param.detach() for name, param in self.params.items()}
        torch.testing.assert_close(fz.unshard(state.params), expected, rtol=0, atol=bound)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("form", ["as it is", "chained"])
@pytest.mark.parametrize("lr_scale", [{"a": 0.2, "[ab]": 0.25, "c": 0.25}, lambda path, leaf: 1 / leaf.shape[0]])
@pytest.mark.parametrize("name", RECIPES)
def test_lr_scale_and_a_scheduled_decay_equal_parameter_groups(name, lr_scale, form):
    recipe, cls, options, bound = RECIPES[name]
    optimizer = FORMS[form](recipe(rate, weight_decay=decay, lr_scale=lr_scale, **options))
    trainer = fz.zero(loss_fn, optimizer, shared_mesh(data=2))
    state, reference = trainer.init(first_params()), OneDevice(cls, options, {"a": 0.2, "b": 0.25, "c": 0.25})
    for step in range(3):
        state, metrics = trainer.step(state, batch_at(step))
        reference.step(step)
        assert metrics.lr == rate(step)
    reference.assert_equals(state, bound)


def test_lr_scale_costs_no_memory():
    def planned(**options):
        return fz.plan(first_params(), fz.optim.adamw(**options), ranks=2, donate=True).bytes_by_kind

    assert planned(lr_scale={"a": 0.1}, weight_decay=decay) == planned()


@pytest.mark.parametrize(
    ("lr_scale", "message"),
    [
        ({"z*": 0.1}, "match no leaf"),
        ({"a": -1}, "at least 0"),
        (0.1, "must map globs"),
        (lambda path, leaf: None, "for a"),
    ],
)
def test_a_bad_lr_scale_is_refused(lr_scale, message):
    with pytest.raises(fz.UsageError, match=message):
        optimizer, params = fz.optim.adamw(lr_scale=lr_scale), first_params()
        optimizer.update(params, optimizer.init(params), params)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", RECIPES)
def test_gradual_unfreezing_equals_torch(name, form, tmp_path):
    recipe, cls, options, bound = RECIPES[name]
    optimizer, reference = FORMS[form](recipe(rate, weight_decay=decay, **options)), OneDevice(cls, options)
    state = None
    for phase, frozen in enumerate([["a", "b"], ["a"], [], ["c"]]):
        trainer = fz.zero(loss_fn, optimizer, shared_mesh(data=2), frozen=frozen, donate=True)
        state = trainer.init(first_params()) if state is None else trainer.adopt(state)
        for step in (2 * phase, 2 * phase + 1):
            state, _ = trainer.step(state, batch_at(step))
            reference.step(step, frozen)
            fz.save(tmp_path, state)
            state = fz.load(tmp_path, trainer.init(first_params()) if step % 2 else None)
        reference.assert_equals(state, bound)
    assert state.step == 8


@pytest.mark.parametrize("name", ["adamw", "from_torch"])
def test_a_load_that_drops_the_moments_of_unfrozen_leaves_warns(name, tmp_path, recwarn):
    optimizer = RECIPES[name][0](0.1)
    first, second = (fz.zero(loss_fn, optimizer, shared_mesh(data=2), frozen=frozen) for frozen in ("a", None))
    like, checkpoints = first.init(first_params()), fz.Checkpoints(tmp_path)
    checkpoints.save(0, state := second.adopt(like))
    checkpoints.restore(state), checkpoints.restore(like.replace(opt_state=None))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"frozen in like, such as opt_state\..*\.a\b"):
        checkpoints.restore(like)


def test_a_load_gives_the_step_at_which_each_leaf_began_whatever_like_has(tmp_path):
    state = fz.optim.scale_by_adam().init(first_params())
    fz.save(tmp_path, state._replace(starts={"a": 2, "b": 1}))
    for starts in (None, {"a": 1}, {"c": 1}):
        assert fz.load(tmp_path, state._replace(starts=starts)).starts == {"a": 2, "b": 1}


class SumsItsRates(optimizers.Reference):
    """Needs whole leaves, and like a schedule-free optimizer keeps a number in each group that depends on its rate."""

    def step(self):
        for group in self.param_groups:
            group["total"] = group.get("total", 0) + group["lr"]
        super().step()

    def direction(self, p, g, state, group):
        return group["total"] * g / (1 + g.norm())


def test_an_unfrozen_leaf_joins_the_torch_group_with_its_settings():
    optimizer = fz.optim.from_torch(SumsItsRates, 0.5, lr_scale={"b": 0.5, "c": 0.5})
    first, second = (fz.zero(loss_fn, optimizer, shared_mesh(data=2), frozen=frozen) for frozen in ("c", None))
    state = second.adopt(first.step(first.init(first_params()), batch_at(0))[0])
    state, _ = second.step(state, batch_at(1))

    plain = {name: x.requires_grad_() for name, x in first_params().items()}
    reference = SumsItsRates([{"params": [plain["a"]]}, {"params": [plain["b"], plain["c"]], "lr": 0.25}], lr=0.5)
    for step, trained in enumerate([["a", "b"], ["a", "b", "c"]]):
        reference.zero_grad()
        loss_fn(plain, batch_at(step)).backward(inputs=[plain[name] for name in trained])
        reference.step()
    torch.testing.assert_close(fz.unshard(state.params), plain, rtol=0, atol=1e-12)


def test_adopting_keeps_the_old_state_and_widens_new_masters():
    params = {name: value.to(torch.bfloat16) for name, value in first_params().items()}
    first, second = (
        fz.zero(loss_fn, fz.optim.adamw(), shared_mesh(data=2), frozen=frozen, precision="bf16", donate=True)
        for frozen in ("a", None)
    )
    old, _ = first.step(first.init(params), batch_at(0).bfloat16())
    before = fz.unshard(old)
    with pytest.raises(fz.UsageError, match=r"trainer\.adopt"):
        second.step(old, batch_at(1).bfloat16())
    new, _ = second.step(second.adopt(old), batch_at(1).bfloat16())
    assert (old.params["a"].dtype, new.params["a"].dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(fz.unshard(old), before, rtol=0, atol=0)


def test_a_state_that_does_not_follow_the_parameters_is_not_adopted():
    listed = fz.optim.Transform(
        lambda params: [torch.zeros_like(x) for x in params.values() if x is not None], lambda g, state, p: (g, state)
    )
    first, second = (fz.zero(loss_fn, listed, shared_mesh(data=2), frozen=frozen) for frozen in ("b", "c"))
    with pytest.raises(fz.UsageError, match="but not these"):
        second.adopt(first.init(first_params()))


def test_a_rate_set_by_hand_applies_from_the_next_step():
    settings = {"lr": 0.5}
    trainer = fz.zero(lambda w, x: w.sum(), fz.optim.sgd(lambda count: settings["lr"]), shared_mesh(data=2))
    state, first = trainer.step(trainer.init(torch.zeros(2)), torch.ones(2))
    settings["lr"] = 0.125
    state, second = trainer.step(state, torch.ones(2))
    assert (first.lr, second.lr, fz.unshard(state.params).tolist()) == (0.5, 0.125, [-0.625, -0.625])


def test_metrics_have_no_rate_where_there_are_several_and_0_for_a_skipped_step():
    optimizer = fz.optim.partition({0: fz.optim.sgd(0.1), 1: fz.optim.sgd(0.2)}, {"a": 0, "*": 1})
    trainer = fz.zero(loss_fn, optimizer, shared_mesh(data=2))
    state = trainer.init(first_params())
    assert trainer.step(state, batch_at(0))[1].lr is None
    assert trainer.step(state, batch_at(0) * torch.nan)[1].lr == 0


@pytest.mark.parametrize(
    ("loss", "weight"),
    [
        (lambda logits, labels: logits.square().mean(), 5),
        (lambda logits, labels: nn.functional.cross_entropy(logits, labels), 3),
        (lambda logits, labels: fz.Loss(logits.mean(), weight=2.5 * len(labels)), 12.5),
        (lambda logits, labels: fz.Sum(logits.sum()), 1),
    ],
)
def test_metrics_have_the_batchs_weight(loss, weight):
    trainer = fz.zero(lambda w, b: loss(b[0] @ w, b[1]), fz.optim.sgd(), shared_mesh(data=2))
    batch = torch.ones(5, 3), torch.tensor([0, -100, 1, 1, -100])
    assert trainer.step(trainer.init(torch.ones(3, 2)), batch)[1].weight == weight

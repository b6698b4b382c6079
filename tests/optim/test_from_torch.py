"""`from_torch` gives each optimizer's one-device result, in the cheapest form that does, or refuses it."""

import collections
import functools
import inspect

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.optim.torch_optim.reach import Reach
from tests.support import optimizers
from tests.support.meshes import bucket_bytes, shared_mesh

SHAPES = {"up": (7, 4), "bias": (4,), "down": (4, 5), "one": (1,), "pair": (2,), "gain": ()}
MATRICES = {"up": (7, 4), "down": (4, 5)}
TORCH_CLASSES = [
    cls
    for cls in vars(torch.optim).values()
    if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
    if inspect.signature(cls.step).parameters["closure"].default is None
]


def first_params(shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def batch_at(step):
    return torch.randn(6, 7, generator=torch.Generator().manual_seed(step))


def loss_fn(params, x):
    h = torch.tanh(x @ params["up"] + params.get("bias", 0)) @ params["down"]
    others = sum(params[name].sin().sum() for name in ("one", "pair", "gain") if name in params)
    return (h + others).square().mean()


def on_one_device(make, steps, shapes=SHAPES, before_step=lambda optimizer, step: None):
    params = {name: nn.Parameter(value) for name, value in first_params(shapes).items()}
    optimizer = make(list(params.values()))
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(steps):
        optimizer.zero_grad()
        loss_fn(params, batch_at(step)).backward()
        before_step(optimizer, step)
        optimizer.step()
    return params, optimizer


def train(trainer, state, steps):
    for step in steps:
        state, _ = trainer.step(state, batch_at(step))
    return state


def assert_same(sharded, expected, bound=1e-9):
    torch.testing.assert_close(fz.unshard(sharded), {k: v.detach() for k, v in expected.items()}, rtol=0, atol=bound)


def check(cls, tmp_path, *, lr=0.01, steps=5, shapes=SHAPES, bound=1e-9, options={}, **kwargs):  # noqa: B006
    """Train on two ranks, save, and go on with three."""
    optimizer = fz.optim.from_torch(cls, lr, **kwargs)
    first, second = (fz.zero(loss_fn, optimizer, shared_mesh(data=ranks), **options) for ranks in (2, 3))
    fz.save(tmp_path, train(first, first.init(first_params(shapes)), range(2)))
    state = train(second, fz.load(tmp_path, second.init(first_params(shapes))), range(2, steps))
    expected, reference = on_one_device(lambda params: cls(params, lr=lr, **kwargs), steps, shapes)
    assert_same(state.params, expected, bound)
    return second, state, expected, reference


@pytest.mark.sweep(2)
@pytest.mark.parametrize("cls", [cls for cls in TORCH_CLASSES if cls is not torch.optim.SparseAdam])
def test_each_optimizer_of_torch(cls, tmp_path):
    check(cls, tmp_path, shapes=MATRICES if cls is torch.optim.Muon else SHAPES)


@pytest.mark.long
@pytest.mark.parametrize("form", [{"foreach": True}, {"fused": True}, {"amsgrad": True, "maximize": True}])
@pytest.mark.parametrize("cls", [torch.optim.Adam, type("Subclass", (torch.optim.Adam,), {})])
def test_each_form_of_adam(cls, form, tmp_path):
    check(cls, tmp_path, **form)


def test_sparse_adam_leaves_unused_rows_alone():
    table = nn.Embedding(9, 3, sparse=True)
    trainer = fz.zero(
        lambda w, ids: w[ids].sin().mean(), fz.optim.from_torch(torch.optim.SparseAdam, 0.1), shared_mesh(data=2)
    )
    state, optimizer = trainer.init(table.weight.detach()), torch.optim.SparseAdam(table.parameters(), 0.1)
    for ids in torch.tensor([[0, 1, 1, 8], [2, 8, 3, 3], [0, 5, 6, 7]]):
        state, _ = trainer.step(state, ids)
        optimizer.zero_grad()
        table(ids).sin().mean().backward()
        optimizer.step()
    torch.testing.assert_close(fz.unshard(state.params), table.weight.detach(), rtol=0, atol=1e-9)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"stage": 0}, {"offload": "cpu", "donate": True}])
def test_published_soap(options, tmp_path):
    from pytorch_optimizer import SOAP

    # It takes its QR decompositions in float32. Square matrices have no null space for rounding to turn.
    shapes = {"up": (7, 4), "down": (4, 4), "bias": (4,)}
    optimizer = fz.optim.from_torch(SOAP, 0.01, precondition_frequency=2, max_precondition_dim=4)
    assert optimizer.optimizer.reach == Reach.LEAF
    check(
        SOAP,
        tmp_path,
        steps=7,
        shapes=shapes,
        bound=1e-6,
        options=options,
        precondition_frequency=2,
        max_precondition_dim=4,
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["SOAP", "KLSOAP", "KLShampoo"])
def test_published_preconditioners_with_a_null_space_given_the_same_gradients(name):
    """The last bit of a gradient would turn their eigenvectors, on one device too."""
    import pytorch_optimizer

    cls = getattr(pytorch_optimizer, name)
    shapes = {"up": (7, 4), "down": (4, 5), "bias": (4,)}
    trainer = fz.zero(loss_fn, fz.optim.from_torch(cls, 0.01), shared_mesh(data=2))
    states = [trainer.init(first_params(shapes))]

    def apply_the_same(reference, step):
        grads = {name: param.grad for name, param in zip(shapes, reference.param_groups[0]["params"], strict=True)}
        states.append(trainer.apply_gradients(states.pop(), grads)[0])

    expected, _ = on_one_device(lambda params: cls(params, lr=0.01), 12, shapes, apply_the_same)
    assert_same(states[0].params, expected)


@pytest.mark.long
def test_published_prodigy_which_couples_its_leaves(tmp_path):
    from pytorch_optimizer import Prodigy

    assert fz.optim.from_torch(Prodigy, 1.0).optimizer.reach == Reach.TREE
    check(Prodigy, tmp_path, lr=1.0, steps=8, d0=1e-3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_schedule_free_with_its_evaluation_weights(name, tmp_path):
    import schedulefree

    trainer, state, expected, reference = check(
        getattr(schedulefree, name), tmp_path, steps=8, options={"donate": True}
    )
    training_weights = {name: value.detach().clone() for name, value in expected.items()}
    reference.eval()
    assert not torch.allclose(training_weights["up"], expected["up"], rtol=0, atol=1e-7)
    evaluated = trainer.eval_params(state)
    assert_same(state.params, training_weights)
    trainer.step(state, batch_at(0))
    assert_same(evaluated, expected)


def test_evaluation_weights_are_refused_where_there_are_none():
    trainer = fz.zero(loss_fn, fz.optim.adamw(), shared_mesh(data=2))
    with pytest.raises(fz.UsageError, match="no separate weights"):
        trainer.eval_params(trainer.init(first_params()))


class Counting(torch.optim.Optimizer):
    """Keeps counts in an attribute, in its group and under a key of its own, and works through `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + torch.tensor([1.0])
        for group in self.param_groups:
            group["lr"] *= 0.9
            for p in group["params"]:
                p.data = p.data - group["lr"] * self.scaled(p.grad.data) * self.calls / self.state["total"].item() ** 2

    def scaled(self, grad):
        return grad


class LargeLeavesDiffer(Counting):
    """Looks elementwise in a trial on small tensors."""

    def scaled(self, grad):
        return grad / grad.norm() if grad.numel() == 28 else grad


class CoupledLate(optimizers.ClippedByTree):
    def direction(self, p, g, state, group):
        return state["t"] * super().direction(p, g, state, group) if state["t"] > 1000 else g


class GrowsItsState(optimizers.Reference):
    def direction(self, p, g, state, group):
        state.setdefault("history", []).append(g.sum(-1))
        return g / (1 + sum(each.norm() for each in state["history"]))


class ByPosition(optimizers.Reference):
    def direction(self, p, g, state, group):
        return g / (1 + [each is p for each in group["params"]].index(True))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("cls", "reach"),
    [
        (Counting, Reach.ELEMENT),
        (LargeLeavesDiffer, Reach.ELEMENT),
        (GrowsItsState, Reach.LEAF),
        (ByPosition, Reach.TREE),
        (optimizers.ClippedByTree, Reach.TREE),
        (optimizers.Lamb, Reach.LEAF),
        (CoupledLate, Reach.TREE),
    ],
)
def test_an_optimizer_gets_what_it_needs(cls, reach, tmp_path):
    kwargs = {"eps": 1e-4, "weight_decay": 0.1} if cls is optimizers.Lamb else {}
    assert fz.optim.from_torch(cls, 0.01, **kwargs).optimizer.reach == reach
    with bucket_bytes(shared_mesh(data=2), 64):
        check(cls, tmp_path, **kwargs)


@pytest.mark.parametrize("cls", [torch.optim.Rprop, optimizers.Momentum, Counting])
def test_an_elementwise_optimizer_sends_nothing(cls):
    mesh = shared_mesh(data=2)

    def bytes_sent(optimizer):
        trainer = fz.zero(
            loss_fn, optimizer, mesh, specs={name: fz.P() for name in SHAPES} | {"up": fz.P(None, "data")}
        )
        state = train(trainer, trainer.init(first_params()), range(2))
        with fz.trace(mesh) as trace:
            trainer.step(state, batch_at(0))
        return trace.bytes_sent

    assert bytes_sent(fz.optim.from_torch(cls, 0.01)) == bytes_sent(fz.optim.sgd(0.01))


@pytest.mark.parametrize("cls", [torch.optim.NAdam, GrowsItsState])
def test_the_plan_has_the_state_that_a_first_step_makes(cls):
    params = {"w": torch.empty(1000, 64, device="meta")}
    expected = 2 * 250 * 64 * 8 if cls is torch.optim.NAdam else 250 * 8
    assert fz.plan(params, fz.optim.from_torch(cls, 0.01), ranks=4).bytes_by_kind["optimizer state"] == expected


def test_schedules_scales_and_a_mask_are_parameter_groups():
    rate, decay = fz.optim.linear_schedule(0.0, 0.1, 3), lambda count: 0.5 / (1 + count)
    optimizer = fz.optim.from_torch(torch.optim.RMSprop, rate, weight_decay=decay, mask="up", lr_scale={"down": 0.1})
    trainer = fz.zero(loss_fn, optimizer, shared_mesh(data=2))

    def set_groups(reference, step):
        for name, group in zip(SHAPES, reference.param_groups, strict=True):
            group.update(lr=rate(step) * (0.1 if name == "down" else 1), weight_decay=decay(step) * (name == "up"))

    expected, _ = on_one_device(lambda ps: torch.optim.RMSprop([{"params": [p]} for p in ps]), 5, SHAPES, set_groups)
    state, metrics = trainer.step(train(trainer, trainer.init(first_params()), range(4)), batch_at(4))
    assert_same(state.params, expected)
    assert metrics.lr == 0.1


@pytest.mark.long
def test_a_function_may_make_its_own_groups(tmp_path):
    def two_groups(params, lr):
        groups = [{"params": [p for p in params if (p.ndim == 2) == wide], "lr": lr * (1 + wide)} for wide in (0, 1)]
        return Counting(groups, lr)

    check(two_groups, tmp_path)


class KeepsAQueue(optimizers.Reference):
    def direction(self, p, g, state, group):
        state.setdefault("recent", collections.deque()).append(g)
        return g


class HidesAQueue(optimizers.Reference):
    def direction(self, p, g, state, group):
        vars(self).setdefault("recent", collections.deque()).append(1)
        return g


class HidesACount(optimizers.Reference):
    def __init__(self, params, lr):
        super().__init__(params, lr=lr)
        counts = iter(range(1, 1000))
        self.direction = lambda p, g, state, group: g / next(counts)


class RemembersItsRate(optimizers.Reference):
    def direction(self, p, g, state, group):
        return g * self.defaults["lr"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(fz.optim.from_torch, torch.optim.LBFGS, 1.0), "needs a closure"),
        (functools.partial(fz.optim.from_torch, KeepsAQueue, 1.0), "recent: deque"),
        (functools.partial(fz.optim.from_torch, HidesAQueue, 1.0), "self.recent"),
        (functools.partial(fz.optim.from_torch, HidesACount, 1.0), "cannot find"),
        (functools.partial(fz.optim.from_torch, RemembersItsRate, lambda count: 0.1), "Give lr as a number"),
        (functools.partial(fz.optim.from_torch, torch.optim.Adam, 1.0, beta=0.9), "unexpected keyword argument 'beta'"),
        (lambda: fz.optim.from_torch(torch.optim.Adam([torch.ones(1)]), 1.0), "takes an optimizer's class"),
        (lambda: fz.zero(loss_fn, torch.optim.Adam([torch.ones(1)]), None), r"from_torch\(Adam, lr"),
    ],
)
def test_what_cannot_be_right_is_refused(make, message):
    with pytest.raises(fz.UsageError, match=message):
        make()


def test_a_trial_leaves_the_programs_random_numbers_alone():
    before = torch.get_rng_state()
    fz.optim.from_torch(optimizers.Momentum, 0.1).init(first_params())
    assert torch.equal(torch.get_rng_state(), before)


def test_the_state_of_another_class_is_refused():
    adam, rmsprop = (fz.optim.from_torch(cls, 0.1) for cls in (torch.optim.Adam, torch.optim.RMSprop))
    params = first_params()
    with pytest.raises(fz.UsageError, match="its state is from Adam"):
        rmsprop.update(params, adam.init(params), params)

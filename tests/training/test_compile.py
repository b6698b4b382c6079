"""`compile=True` gives the results of eager steps, from one compilation of each kind of block."""

import copy
import functools
import gc
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from tests.support import models
from tests.support.checks import assert_gradients_match
from tests.support.compiler import fresh_compiler
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.sweep

GAIN = 1.0


@pytest.fixture
def mesh():
    return shared_mesh(data=2)


@pytest.fixture
def graphs(mesh):
    with fresh_compiler(mesh) as count:
        yield count


def results(loss_fn, params, batch, mesh, steps=2, **options):
    trainer = fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, **options)
    state = trainer.init(params)
    for _ in range(steps):
        state, metrics = trainer.step(state, batch)
    return fz.unshard(state.params), metrics.loss


def assert_as_eager(*arguments, bound=1e-12, **options):
    fast, eager = (results(*arguments, compile=compile, **options) for compile in (True, False))
    torch.testing.assert_close(fast, eager, rtol=0, atol=bound)


def module_loss(module):
    params, apply = fz.functional(module)
    return lambda params, batch: (apply(params, batch["x"]) - batch["y"]).square().mean(), params


class Parts(NamedTuple):
    given: torch.Tensor
    change: torch.Tensor


class Block(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), *layers, nn.Tanh())

    def forward(self, x):
        parts = Parts(x, amplified(self.inner(x)))
        return parts.given + parts.change


def amplified(x):
    return GAIN * x


@pytest.mark.long
def test_inductor_gives_the_unsharded_gradients_and_compiles_a_block_once(mesh):
    model, tokens = GPT(11, 8, 16, layers=3, heads=2), torch.randint(11, (4, 8))
    params, apply = fz.functional(model)
    next_token_loss(model(tokens), tokens).backward()
    with fresh_compiler(mesh, quick=False) as graphs:
        for stage in (3, 3, 1):
            trainer = fz.zero(
                lambda p, t: next_token_loss(apply(p, t), t), fz.optim.sgd(), mesh, stage=stage, compile=True
            )
            grads = fz.unshard(trainer.gradients(trainer.init(params), tokens)[2])
            torch.testing.assert_close(grads, {name: x.grad for name, x in params.items()}, rtol=0, atol=1e-12)
            assert graphs() == 1


@pytest.mark.long
def test_inductor_draws_the_random_numbers_of_an_eager_step(mesh):
    with fresh_compiler(mesh, quick=False) as graphs:
        assert_as_eager(
            *module_loss(nn.Sequential(Block(nn.Dropout()), Block(nn.Dropout()))), models.regression(8), mesh
        )
        assert graphs()


@pytest.mark.long
def test_a_notebooks_blocks_are_compiled_once_and_follow_its_globals(mesh, graphs, monkeypatch):
    arguments = *module_loss(nn.Sequential(nn.Linear(4, 4), Block(), Block(), Block())), models.regression(8), mesh
    before = results(*arguments, compile=True)
    each_rank(mesh, lambda rank: gc.collect())
    torch.testing.assert_close(results(*arguments, compile=True), before, rtol=0, atol=0)
    assert graphs() == 1
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert results(*arguments, compile=True)[1] != before[1]
    assert_as_eager(*arguments)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class CheckpointedBranch(Block):
    def branch(self, x):
        h = self.inner(x)
        return self.inner(h if h.sum().item() > 0 else -h)

    def forward(self, x):
        return 2 * checkpoint(self.branch, x, use_reentrant=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        scores = self.gate(x).softmax(1)
        return self.experts[int(scores[0].argmax())](x) * scores[:, :1]


class Synced(Block):
    def forward(self, x):
        return self.inner(x - fz.pmean(x.mean(0), "data"))


class Recomputed(Block):
    @fz.remat
    def forward(self, x):
        return self.inner(x)


def hooked():
    model = nn.Sequential(nn.Linear(4, 4), Block(), Block(), Block())
    model[2].inner[0].register_forward_hook(lambda module, args, result: 3 * result)
    return model


def tied():
    model = nn.Sequential(Block(), Block(), Block())
    model[2].inner[0].weight = model[0].inner[0].weight
    return model


def twice(make):
    return lambda: nn.Sequential(make(), make())


MODULES = {
    "BatchNorm": twice(lambda: Block(nn.BatchNorm1d(4))),
    "an assigned buffer": twice(lambda: Block(Running())),
    "a hook on one block": hooked,
    "tied": tied,
    "a checkpoint inside": twice(Checkpointed),
    "experts": twice(Experts),
    "a collective": twice(Synced),
    "weight norm": twice(lambda: Block(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))),
    "torch's transformer": twice(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", MODULES)
def test_modules(mesh, graphs, name):
    assert_as_eager(*module_loss(MODULES[name]()), models.regression(8), mesh)
    assert graphs()


@pytest.mark.long
def test_mixed_precision_casts_inside_one_graph(mesh, graphs):
    model = nn.Sequential(nn.Linear(4, 4), *(Block(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(2))).float()
    precision = fz.Precision("bf16", keep_fp32="*.inner.1.*")
    assert_as_eager(*module_loss(model), models.regression(8), mesh, precision=precision)
    assert graphs() == 1


def doubled(f):
    return functools.wraps(f)(lambda *args: 2 * f(*args))


def through(layer):
    return lambda params, batch: models.forward(params, batch["x"], layer).mean()


LOSSES = {
    "gathered": through(fz.gathered(models.layer)),
    "remat outside": through(fz.remat(fz.gathered(models.layer))),
    "remat on two lengths": lambda p, b: sum(LOSSES["remat outside"](p, {"x": b["x"][:rows]}) for rows in (4, 3)),
    "nested": through(fz.gathered(lambda w, b, h: 2 * fz.gathered(models.layer)(w, b, h))),
    "torch.func inside": through(fz.gathered(lambda w, b, h: torch.func.vmap(lambda r: models.layer(w, b, r))(h))),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", LOSSES)
def test_functions(mesh, graphs, name):
    assert_as_eager(LOSSES[name], models.mlp(), models.regression(8), mesh)
    assert graphs()


@pytest.mark.long
@pytest.mark.parametrize("decorate", [doubled, lambda f: f])
def test_remat_inside_a_gathered_function(mesh, graphs, decorate):
    assert_as_eager(through(fz.gathered(decorate(fz.remat(models.layer)))), models.mlp(), models.regression(8), mesh)


@pytest.mark.long
@pytest.mark.parametrize("block", [Recomputed, CheckpointedBranch])
def test_a_checkpoint_that_cannot_be_traced_recomputes_what_it_ran(mesh, graphs, block):
    assert_as_eager(*module_loss(twice(block)()), models.regression(8), mesh)


@pytest.mark.long
def test_a_function_that_closes_over_a_sharded_weight_stays_right(mesh, graphs):
    def loss_fn(params, batch):
        return fz.gathered(lambda w, h: (h @ w).tanh() @ params["w1"].T)(params["w0"], batch["x"]).mean()

    assert_as_eager(loss_fn, models.mlp(), models.regression(8), mesh)


@pytest.mark.long
def test_the_program_may_compile_for_itself(mesh, graphs, stage):
    def loss_fn(params, batch):
        return through(fz.gathered(torch.compile(models.layer, backend="aot_eager")))(params, batch)

    plain = through(models.layer)
    assert_gradients_match(loss_fn, models.mlp(), models.regression(8), mesh, plain=plain, stage=stage)
    assert graphs()


@pytest.mark.parametrize("stage", [0, 3])
def test_the_program_may_compile_a_loss_whose_module_has_a_non_persistent_buffer(mesh, graphs, stage):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gain

    module = Scaled(4, 3)
    module.register_buffer("gain", torch.arange(3.0), persistent=False)
    plain, params = module_loss(module)
    batch = {"x": torch.randn(6, 4), "y": torch.randn(6, 3)}
    assert_gradients_match(torch.compile(plain, backend="aot_eager"), params, batch, mesh, plain=plain, stage=stage)
    assert graphs()


def test_under_a_transform_nothing_is_compiled_and_a_warning_says_so(mesh, graphs):
    def loss_fn(params, batch):
        return torch.func.grad(lambda x: LOSSES["gathered"](params, {"x": x}))(batch["x"]).square().sum()

    with pytest.warns(fz.TrainingWarning, match=r"compiled nothing.*fz\.gathered"):
        assert_as_eager(loss_fn, models.mlp(), models.regression(8), mesh)
    assert not graphs()


@pytest.mark.long
def test_a_second_backward_pass_through_compiled_code_is_refused(mesh, graphs):
    def loss_fn(params, batch):
        x = batch["x"].requires_grad_()
        return torch.autograd.grad(LOSSES["gathered"](params, {"x": x}), x, create_graph=True)[0].square().sum()

    with pytest.raises(fz.Error, match=r"double backward|create_graph"):
        results(loss_fn, models.mlp(), models.regression(8), mesh, compile=True)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "write", [lambda w: w.data.mul_(2), lambda w: w.detach().mul_(2), lambda w: setattr(w, "data", 2 * w)]
)
def test_a_write_to_a_weight_is_still_refused(mesh, graphs, stage, write):
    def layer(w, b, h):
        write(w)
        return models.layer(w, b, h)

    with pytest.raises(fz.UsageError, match="in place"):
        results(through(fz.gathered(layer)), models.mlp(), models.regression(8), mesh, stage=stage, compile=True)


def test_evaluate(mesh, graphs):
    model, x = nn.Sequential(Block(), Block()), torch.randn(8, 4)
    params, apply = fz.functional(copy.deepcopy(model), mesh)
    torch.testing.assert_close(fz.evaluate(apply, compile=True)(params, x), model(x), rtol=0, atol=1e-12)
    assert graphs() == 1

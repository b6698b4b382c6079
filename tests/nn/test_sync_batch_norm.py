"""`nn.SyncBatchNorm` gives the result of the whole batch. Outside a process group, torch's own is a BatchNorm."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support.checks import assert_close
from tests.support.compiler import fresh_compiler
from tests.support.meshes import shared_mesh
from tests.support.modules import assert_trains_as_plain


class WithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class OfSomeRows(nn.SyncBatchNorm):
    def forward(self, x):
        chosen = x[:, 0] > 0
        return x.index_put((chosen,), super().forward(x[chosen]))


def between_layers(norm):
    return lambda: nn.Sequential(nn.Linear(4, 3), norm(), nn.Tanh(), nn.Linear(3, 2))


MODELS = {
    "plain": between_layers(lambda: nn.SyncBatchNorm(3)),
    "cumulative": between_layers(lambda: nn.SyncBatchNorm(3, momentum=None, affine=False)),
    "no statistics": between_layers(lambda: nn.SyncBatchNorm(3, track_running_stats=False)),
    "subclass": between_layers(lambda: WithActivation(3)),
    "images": lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.SyncBatchNorm(3)),
    "evaluating": lambda: between_layers(lambda: nn.SyncBatchNorm(3))().eval(),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.long), 3])
def test_uneven_rows(mesh, stage, name):
    assert_trains_as_plain(MODELS[name], mesh, batches=[torch.randn(rows, 4) + 3 for rows in (7, 4)], stage=stage)


@pytest.mark.parametrize(
    "axes", [{"data": 1}, pytest.param({"replica": 2, "data": 2}, marks=pytest.mark.long)], ids=str
)
def test_other_meshes(axes):
    assert_trains_as_plain(MODELS["plain"], shared_mesh(**axes))


def test_a_rank_may_have_no_values(mesh):
    x = torch.randn(6, 4)
    x[:, 0] = torch.tensor([1, 2, -1, -1, 3, -1])
    assert_trains_as_plain(lambda: OfSomeRows(4), mesh, batches=[x])


def test_each_microbatch_spans_the_ranks(mesh):
    model, x = MODELS["plain"](), torch.randn(12, 4)
    params, apply = fz.functional(model)
    trainer = fz.zero(
        lambda p, x: checkpoint(apply, p, x, use_reentrant=False).sin().mean(), fz.optim.sgd(), mesh, microbatches=2
    )
    state, _, grads = trainer.gradients(trainer.init(params), x)
    for rows in x.view(3, 2, 2, 4).unbind(1):
        (model(rows.flatten(0, 1)).sin().mean() / 2).backward()
    assert_close(fz.unshard(grads["0.weight"]), model[0].weight.grad)
    assert_close(fz.unshard(state.params["1.running_var"]), model[1].running_var)


def test_a_rank_with_no_rows_is_refused(mesh):
    with pytest.raises(fz.MismatchError, match=r"(?s)SyncBatchNorm.*empty"):
        assert_trains_as_plain(MODELS["plain"], mesh, batches=[torch.randn(2, 4)])


@pytest.mark.long
def test_compiled_in_bf16():
    model, x = nn.Sequential(MODELS["plain"](), MODELS["images"]()).float(), torch.randn(8, 4).float()
    params, apply = fz.functional(model, mesh := shared_mesh(data=2))
    with fresh_compiler(mesh):
        output = fz.evaluate(lambda p, x: apply.bind(p)[1](x), precision="bf16", compile=True)(params, x)
    torch.testing.assert_close(output, model[1](x).bfloat16(), rtol=0.02, atol=0.05)

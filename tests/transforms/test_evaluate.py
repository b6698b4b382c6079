import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import models
from tests.support.checks import assert_close

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_scalars_are_averaged_and_rows_concatenated(mesh, stage, rows, microbatches):
    def fn(params, batch, scale):
        assert not torch.is_grad_enabled()
        return {"loss": models.mse(params, batch), "outputs": models.forward(params, batch["x"]) * scale}

    params, batch = models.mlp(), models.regression(rows)
    state = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage).init(params)
    with torch.no_grad():
        expected = fn(params, batch, 2)
    assert_close(fz.evaluate(fn, microbatches=microbatches)(state.params, batch, 2), expected)


def test_a_loss_keeps_its_summed_weight(mesh):
    def fn(w, x):
        return fz.Loss(w * x.sum() / x.count_nonzero(), x.count_nonzero(), aux={"rows": x})

    x = torch.tensor([[1.0, 0], [0, 0], [3, 5]])
    result = fz.evaluate(fn)(fz.shard(torch.tensor(2.0), fz.P(), mesh), x)
    assert_close(tuple(result), (torch.tensor(6.0), torch.tensor(3.0), {"rows": x}))


def test_lists_of_predictions_are_concatenated(mesh):
    w = fz.shard(torch.tensor(2), fz.P(), mesh)
    assert fz.evaluate(lambda w, x: (w * x).tolist())(w, torch.arange(6)) == [0, 2, 4, 6, 8, 10]


def test_changes_to_buffers_are_dropped(mesh):
    params = fz.shard({"count": nn.Buffer(torch.zeros(3))}, fz.P("data"), mesh)
    assert fz.evaluate(lambda p, x: p["count"].add_(1).mean(), microbatches=2)(params, torch.ones(6)) == 1
    assert fz.unshard(params)["count"].tolist() == [0, 0, 0]


def test_bad_input(mesh):
    with pytest.raises(fz.UsageError, match="no sharded leaf"):
        fz.evaluate(models.mse)(models.mlp(), models.regression())
    with pytest.raises(fz.UsageError, match="no rows"):
        fz.evaluate(models.mse)(fz.shard(models.mlp(), fz.P(), mesh), models.regression(0))
    with pytest.raises(fz.UsageError, match="pad_value must be a number"):
        fz.evaluate(models.mse, pad_value="<pad>")


def test_results_may_arrive_at_a_rank_that_is_inside_a_transform(mesh):
    def fn(weights, x):
        for w in weights[: int(x[0])]:
            x = torch.func.grad(lambda x, w=w: fz.gathered(torch.mul)(w, x).sum())(x)
        return x

    weights = fz.shard([torch.full((1,), 5.0), torch.full((1,), 7.0)], fz.P("data"), mesh)
    assert fz.evaluate(fn)(weights, torch.tensor([0.0, 1, 2])).tolist() == [0, 5, 7]

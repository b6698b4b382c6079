import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


def check(loss_fn, plain, params, batch, mesh, **options):
    """Against `plain` on the whole batch."""
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options)
    loss, expected = reference.mean_loss_and_gradients(plain, params, batch, ranks=1)
    for _ in range(2):
        _, metrics, grads = trainer.gradients(trainer.init(params), batch)
        assert_close((metrics.loss, fz.unshard(grads)), (loss, expected))
        assert_close(metrics.grad_norm, torch.nn.utils.get_total_norm(expected.values()).item())


@pytest.mark.parametrize("vary", [lambda x: x, lambda x: fz.pvary(x, "data")], ids=["bare", "pvary"])
def test_statistics_over_the_whole_batch(mesh, stage, vary):
    def loss_fn(params, batch, mean=lambda x: vary(fz.pmean(x, "data"))):
        h = models.forward(params, batch["x"])
        return ((h - mean(h.mean(0))) * batch["y"]).square().mean()

    check(loss_fn, lambda p, b: loss_fn(p, b, lambda x: x), models.mlp(), models.regression(6), mesh, stage=stage)


def test_an_empty_piece_raises(mesh, stage):
    trainer = fz.zero(lambda w, x: fz.all_gather(w * x, "data").sum(), fz.optim.sgd(), mesh, stage=stage)
    with pytest.raises(fz.MismatchError, match=r"(?s)ranks 0-1: all_gather.*rank 2: .*no microbatch may be"):
        trainer.step(trainer.init(torch.ones(3)), torch.ones(2, 1))


SPLIT = {"stem": fz.P("data"), "up": fz.P("data", "model"), "down": fz.P("model", "data")}


def tensor_parallel(enter=lambda h: fz.pvary(h, "model"), leave=lambda h: fz.psum(h, "model"), wrap=lambda f: f):
    def block(up, down, h):
        return leave(torch.tanh(enter(h) @ up) @ down)

    return lambda p, batch: (wrap(block)(p["up"], p["down"], batch["x"] @ p["stem"]) - batch["y"]).square().mean()


def split_params():
    return {"stem": torch.randn(4, 4), "up": torch.randn(4, 5), "down": torch.randn(5, 4)}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("wrap", [lambda f: f, fz.gathered, fz.remat], ids=["bare", "gathered", "remat"])
def test_a_leaf_stays_split_along_the_users_axis(stage, wrap):
    mesh, plain = shared_mesh(data=2, model=2), tensor_parallel(lambda h: h, lambda h: h)
    check(tensor_parallel(wrap=wrap), plain, split_params(), models.regression(), mesh, stage=stage, specs=SPLIT)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (tensor_parallel(enter=lambda h: h), r"stem is shared along 'model'.*fz.pvary"),
        (tensor_parallel(leave=lambda h: h), r"varies along 'model'.*fz.psum"),
        (tensor_parallel(leave=lambda h: fz.all_gather(h[None], "model").sum(0)), r"varies along 'model'.*fz.psum"),
        (tensor_parallel(leave=lambda h: checkpoint(torch.sin, h, use_reentrant=True)), "varies along 'model'"),
    ],
)
def test_a_missing_collective_along_the_users_axis_raises(loss_fn, message):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=2, model=2), specs=SPLIT)
    with pytest.raises(fz.UsageError, match=message):
        trainer.step(trainer.init(split_params()), models.regression())


@pytest.mark.parametrize(("leak", "message"), [("aux", "aux on rank 1 differs"), ("buffer", "buffer seen differs")])
def test_nothing_that_varies_along_the_users_axis_passes_for_shared(leak, message):
    def loss_fn(params, batch):
        norm = params["up"].detach().norm()
        params["seen"].copy_(norm * (leak == "buffer"))
        return fz.Loss(tensor_parallel()(params, batch), aux=norm * (leak == "aux"))

    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=2, model=2), specs=SPLIT | {"seen": fz.P()})
    with pytest.raises(fz.MismatchError, match=message):
        trainer.step(trainer.init(split_params() | {"seen": torch.nn.Buffer(torch.zeros(()))}), models.regression())

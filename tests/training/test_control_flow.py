"""Programs that hang other ZeRO libraries, or give them wrong gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.ranks.mesh import run
from fzero.spmd import moves
from fzero.training import gradients
from tests.support import models, reference
from tests.support.checks import assert_close, assert_gradients_match
from tests.support.meshes import shared_mesh

HIDDEN = (2, 5, 9)


def expert_loss(wrap, params, batch):
    chosen = batch["expert"][0].item()
    expert = wrap(lambda up, down, h: torch.tanh(h @ up) @ down)
    return (expert(params[f"up{chosen}"], params[f"down{chosen}"], batch["x"] @ params["stem"]) - 1).square().mean()


def check_experts(mesh, stage, steps):
    """The ranks take one expert, another each step, and then each takes its own. Every gradient is compared."""
    params = {"stem": torch.randn(3, 3)}
    for i, hidden in enumerate(HIDDEN):
        params |= {f"up{i}": torch.randn(3, hidden), f"down{i}": torch.randn(hidden, 3)}
    trainer = fz.zero(functools.partial(expert_loss, fz.gathered), fz.optim.sgd(0.01), mesh, stage=stage)
    state = trainer.init(params)
    for step in range(2 * steps):
        chosen = torch.full((mesh.size,), step % 3) if step < steps else torch.randint(3, (mesh.size,))
        batch = {"x": torch.randn(2 * mesh.size, 3), "expert": chosen.repeat_interleave(2)}
        plain = functools.partial(expert_loss, lambda f: f)
        _, expected = reference.mean_loss_and_gradients(plain, params, batch, mesh.size)
        state, _ = trainer.step(state, batch)
        after = fz.unshard(state.params)
        assert_close({name: (params[name] - after[name]) / 0.01 for name in params}, expected)
        params = after


def test_a1_experts_of_unequal_size(stage):
    check_experts(shared_mesh(data=2), stage, steps=200 if stage == 3 else 20)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a1_for_200_steps_at_every_stage(ranks, stage):
    check_experts(shared_mesh(data=ranks), stage, steps=200)


@pytest.fixture(params=[1, 100, None], ids="bucket={}".format)
def bucket_bytes(request, mesh):
    def resize(rank, sizes):
        moves.PACK_BELOW_BYTES, moves.BUCKET_BYTES, gradients.POOL_BYTES = sizes

    usual = moves.PACK_BELOW_BYTES, moves.BUCKET_BYTES, gradients.POOL_BYTES
    run(mesh, "a test", resize, usual if request.param is None else [request.param] * 3)
    yield
    run(mesh, "a test", resize, usual)


CHECKPOINTS = {
    "remat": fz.remat,
    "reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
    "non-reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("gather", [fz.gathered, lambda f: f], ids=["gathered", "bare"])
def test_a3_two_forwards_through_checkpointed_blocks(mesh, stage, kind, gather, bucket_bytes):
    def loss_fn(params, batch, layer):
        chosen, rejected = (models.forward(params, batch[side], layer).sum(1) for side in "xy")
        return -F.logsigmoid(chosen - rejected).mean()

    assert_gradients_match(
        functools.partial(loss_fn, layer=CHECKPOINTS[kind](gather(models.layer))),
        models.mlp(3),
        models.regression(),
        mesh,
        plain=functools.partial(loss_fn, layer=models.layer),
        stage=stage,
    )


def test_each_piece_has_its_own_depth(mesh, stage):
    def loss_fn(params, batch):
        h = batch["x"]
        for i in range(batch["depth"][0]):
            h = fz.gathered(models.layer)(params[f"w{i % 3}"], params[f"b{i % 3}"], h)
        return h.square().mean()

    batch = models.regression(6) | {"depth": torch.tensor([5, 0, 1, 3, 2, 7])}
    assert_gradients_match(loss_fn, models.mlp(3), batch, mesh, stage=stage, microbatches=2)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_rank_raises_and_even_a_donated_state_survives(mesh, stage, where):
    def refuse(*_):
        raise KeyError("no such token")

    def loss_fn(params, batch, fail):
        h = models.layer(params["w0"], params["b0"], batch["x"])
        if fail and fz.axis_index("data") == 1:
            refuse() if where == "forward" else h.register_hook(refuse)
        return (models.layer(params["w1"], params["b1"], h) - batch["y"]).square().mean()

    params, batch = models.mlp(), models.regression()
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, donate=True)
    state = trainer.init(params)
    trainer.gradients(state, batch, False)  # the next call then fails inside a window
    with pytest.raises(fz.RankError, match=r'(?s)On rank 1: .*test_control_flow.py.*raise KeyError\("no such token"\)'):
        trainer.step(state, batch, True)
    _, expected = reference.mean_loss_and_gradients(models.mse, params, batch, mesh.size)
    assert_close(fz.unshard(trainer.gradients(state, batch, False)[2]), expected)

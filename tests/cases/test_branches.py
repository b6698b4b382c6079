"""Programs that hang other ZeRO libraries, or give them wrong gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.comm import bucketing
from fzero.runtime.mesh import run
from fzero.training.grads import reduce
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal, assert_gradients_match

pytestmark = pytest.mark.sweep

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


@pytest.mark.sweep(1)
def test_ranks_may_choose_experts_of_unequal_size(mesh, stage):
    check_experts(mesh, stage, steps=12)


@pytest.mark.long
def test_ranks_may_choose_other_experts_for_200_steps(any_mesh, stage):
    check_experts(any_mesh, stage, steps=200)


@pytest.fixture(params=[1, 100, None], ids="bucket={}".format)
def bucket_bytes(request, mesh):
    def resize(rank, sizes):
        bucketing.PACK_BELOW_BYTES, bucketing.BUCKET_BYTES, reduce.POOL_BYTES = sizes

    usual = bucketing.PACK_BELOW_BYTES, bucketing.BUCKET_BYTES, reduce.POOL_BYTES
    run(mesh, "a test", resize, usual if request.param is None else [request.param] * 3)
    yield
    run(mesh, "a test", resize, usual)


CHECKPOINTS = {
    "remat": fz.remat,
    "reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
    "non-reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("gather", [fz.gathered, lambda f: f], ids=["gathered", "bare"])
def test_two_forwards_through_checkpointed_blocks(mesh, stage, kind, gather, bucket_bytes):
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


def test_only_rank_0_has_the_input_of_an_optional_encoder(any_mesh, stage):
    def loss_fn(params, batch):
        h = batch["x"]
        if batch["has_image"].any():
            h = h + fz.gathered(models.layer)(params["w1"], params["b1"], batch["y"])
        return models.layer(params["w0"], params["b0"], h).square().mean()

    batch = models.regression(6) | {"has_image": torch.arange(6) == 0}
    assert_gradients_match(loss_fn, models.mlp(), batch, any_mesh, stage=stage)


def test_decoding_stops_at_another_length_on_each_rank_and_training_goes_on(mesh, stage):
    def decode(params, lengths):
        h, tokens = torch.ones(1, 4), []
        for _ in range(lengths.item()):
            h = models.forward(params, h.roll(1))
            tokens.append(h.argmax(1))
        return torch.stack(tokens, 1)

    params, lengths, batch = models.mlp(), torch.tensor([2, 5, 3, 1])[: mesh.size], models.regression()
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage)
    state = trainer.init(params)
    expected = nn.utils.rnn.pad_sequence([decode(params, n)[0] for n in lengths], batch_first=True, padding_value=-1)
    for _ in range(2):
        assert_equal(fz.evaluate(decode, pad_value=-1)(state.params, lengths), expected)
    with pytest.raises(fz.UsageError, match=r"ragged.*pad_value="):
        fz.evaluate(decode)(state.params, lengths)
    _, grads = reference.mean_loss_and_gradients(models.mse, params, batch, 1)
    assert_close(fz.unshard(trainer.gradients(state, batch)[2]), grads)


def test_a_contrastive_loss_on_gathered_features(any_mesh, stage):
    def loss_fn(params, batch, gather=lambda x: fz.all_gather(x, "data")):
        queries, keys = (models.forward(params, batch[side]) for side in "xy")
        return F.cross_entropy(queries @ gather(keys).T, batch["row"])

    params, batch = models.mlp(), models.regression(12) | {"row": torch.arange(12)}
    trainer = fz.zero(loss_fn, fz.optim.sgd(), any_mesh, stage=stage)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    expected = reference.mean_loss_and_gradients(lambda p, b: loss_fn(p, b, lambda x: x), params, batch, ranks=1)
    assert_close((metrics.loss, fz.unshard(grads)), expected)

"""An exception on one rank reaches all."""

import time

import pytest

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close

pytestmark = pytest.mark.sweep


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
    trainer.gradients(state, batch, False)  # the next call then fails while it is prefetching
    start = time.monotonic()
    with pytest.raises(fz.RankError, match=r'(?s)On rank 1: .*test_exceptions.py.*raise KeyError\("no such token"\)'):
        trainer.step(state, batch, True)
    assert time.monotonic() - start < 2
    _, expected = reference.mean_loss_and_gradients(models.mse, params, batch, mesh.size)
    assert_close(fz.unshard(trainer.gradients(state, batch, False)[2]), expected)


def test_different_errors_on_different_ranks_are_all_reported(mesh):
    class OwnError(fz.Error):
        def __init__(self, rank, reason):
            super().__init__(f"{reason} {rank}")

    def f():
        raise OwnError(fz.axis_index("data"), "broken on")

    with pytest.raises(fz.RankError, match=r"(?s)^On rank 0: Traceback.*broken on 0\nAlso, on rank 1: .*broken on 1"):
        fz.shard_map(f, mesh, in_specs=(), out_specs=fz.P())()

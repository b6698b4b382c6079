"""Assertions that many tests share."""

import functools

import torch

import fzero as fz
from tests.support import reference

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def assert_gradients_match(loss_fn, params, batch, mesh, *, plain=None, microbatches=1, **options):
    """`plain` is the same loss without fzero, if `loss_fn` uses any."""
    loss, expected = reference.mean_loss_and_gradients(plain or loss_fn, params, batch, mesh.size, microbatches)
    assert any(grad.any() for grad in expected.values())
    trainer = fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, microbatches=microbatches, **options)
    state = trainer.init(params)
    for _ in range(2):  # the second time, with prefetching
        _, metrics, grads = trainer.gradients(state, batch)
        assert_close(metrics.loss, loss)
        assert_close(fz.unshard(grads), expected)

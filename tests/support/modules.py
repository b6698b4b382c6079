"""Training a module through `fz.functional`, against training the module itself."""

import torch

import fzero as fz
from tests.support import reference
from tests.support.checks import assert_close


def mean_sine(model, x):
    return model(x).sin().mean()


def assert_trains_as_plain(build, mesh, loss=mean_sine, batches=None, **options):
    """The weights and buffers after three steps."""
    batches = list(torch.randn(3, 6, 4)) if batches is None else batches
    torch.manual_seed(1)
    params, apply = fz.functional(build())
    trainer = fz.zero(lambda p, x: loss(apply.bind(p), x), fz.optim.sgd(0.1), mesh, **options)
    state = trainer.init(params)
    for batch in batches:
        state, _ = trainer.step(state, batch)
    torch.manual_seed(1)
    expected = reference.trained(build(), loss, batches)
    assert_close(
        {name: x.data for name, x in fz.unshard(state.params).items()}, {name: expected[name] for name in params}
    )

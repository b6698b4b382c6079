"""An update's operations do not grow with the leaves. On a GPU each is one launch, or a few for long lists."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fzero as fz

OPTIMIZERS = {
    "sgd": fz.optim.sgd(0.1, 0.9, weight_decay=0.1, nesterov=True),
    "lion": fz.optim.lion(weight_decay=0.1),
    "a chain": fz.optim.chain(fz.optim.scale_by_adam(), fz.optim.scale(-0.1)),
}


class Count(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_operations_do_not_grow_with_the_leaves(name):
    def operations(leaves):
        params = [torch.randn(3, dtype=dtype) for dtype in (torch.float32, torch.float64) for _ in range(leaves)]
        state = OPTIMIZERS[name].init(params)
        with Count() as count:
            OPTIMIZERS[name].update(params, state, params)
        return count.operations

    assert operations(2) == operations(50) > 0


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_many_leaves_at_once_give_what_each_gives_alone(name, monkeypatch):
    monkeypatch.setattr(fz.optim.many, "_BATCH_BYTES", 40)
    optimizer, shapes = OPTIMIZERS[name], [(3,), (), (0, 2), (4, 4), (2,), (1,)]
    params = [torch.randn(shape, dtype=dtype) for shape in shapes for dtype in (torch.bfloat16, torch.float64)]

    def update(tree):
        return optimizer.update(tree, optimizer.init(tree), tree)[0]

    alone = [update(leaf.clone().requires_grad_()).detach() for leaf in params]  # which takes the plain path
    torch.testing.assert_close(update(params), alone, rtol=0, atol=0)

"""What a module remembers between calls is carried to the next step, or refused."""

import pytest
import torch
from torch import nn

from tests.support.compiler import fresh_compiler
from tests.support.meshes import shared_mesh
from tests.support.modules import assert_trains_as_plain


class Centred(nn.Linear):
    """Its updates are linear in the batch, so the mean over the ranks is exact."""

    def __init__(self, update):
        super().__init__(4, 4)
        self.update, self.centre = update, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        h = super().forward(x)
        result = h - self.centre
        self.update(self, 0.5 * self.centre + 0.5 * h.detach().mean(0))
        return result


def assign_data(module, value):
    module.centre.data = value


def assign_and_go_on(module, value):
    module.centre = value / 4
    module.centre.data = module.centre * 2
    module.centre.mul_(2)


UPDATES = [assign_data, assign_and_go_on, lambda module, value: module.centre.data.copy_(value)]


@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_that_is_set_through_data(mesh, update):
    assert_trains_as_plain(lambda: Centred(update), mesh)


@pytest.mark.long
@pytest.mark.parametrize("update", UPDATES[::2])
def test_a_buffer_that_compiled_code_sets_through_data(update):
    with fresh_compiler(mesh := shared_mesh(data=2)):
        assert_trains_as_plain(lambda: Centred(update), mesh, compile=True)


def test_a_composable_checkpoint_recomputes(mesh):
    from torch.distributed._composable import checkpoint

    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        checkpoint(model[1])
        return model

    def loss(model, x):
        h = model(x)
        assert h.grad_fn._raw_saved_result.unpack_hook is not None
        return h.sin().mean()

    assert_trains_as_plain(build, mesh, loss)

"""Modules that are built on the meta device, and born sharded."""

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.comm import bucketing
from fzero.runtime.mesh import run
from tests.support.checks import assert_close, assert_equal
from tests.support.memory import peak_growth
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


def born(make, mesh, **options):
    with torch.device("meta"):
        module = make()
    return fz.functional(module, mesh, **options)


def test_initial_weights_are_the_same_on_every_mesh():
    def weights(ranks, seed=0):
        return fz.unshard(
            born(lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), shared_mesh(data=ranks), seed=seed)[0]
        )

    first = weights(1)
    assert_equal([weights(2), weights(4)], [first, first])
    assert (
        len(torch.cat([first["0.weight"], first["1.weight"], weights(1, seed=1)["0.weight"]]).unique()) == 3 * 64 * 64
    )
    assert 0.12 < first["0.weight"].max() <= 1 / 8  # nn.Linear's own bound


@pytest.mark.long
def test_no_process_holds_the_full_model():
    with fz.Mesh(data=4, device="cpu") as mesh:
        born(lambda: nn.Linear(2, 2), mesh)
        growth = peak_growth(
            mesh, lambda: born(lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(40))), mesh)
        )
    assert max(growth) < 0.5 * 40 * 1024 * 1024 * 8


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.gain, self.given = nn.Parameter(torch.empty(6)), nn.Linear(2, 2, device="cpu")
        self.table, self.steps = (
            nn.Buffer(torch.empty(3), persistent=False),
            nn.Buffer(torch.empty((), dtype=torch.long)),
        )

    def reset_parameters(self):
        self.gain.data = torch.full((6,), 3.0)
        self.table, self.steps = torch.arange(3.0), torch.tensor(0)
        for block in self.blocks:
            nn.init.orthogonal_(block.weight)
            nn.init.trunc_normal_(block.bias.data, std=0.1, a=-0.1, b=0.1)
        for block in self.blocks:
            block.weight.data.mul_(2)
            block.weight[0].zero_()

    def forward(self, x):
        return self.table[None]


def test_a_parents_initialiser_may_come_back_to_its_children(tmp_path):
    with fz.Mesh(data=2, device="cpu") as mesh:
        run(mesh, "a test", lambda rank: setattr(bucketing, "BUCKET_BYTES", 1))  # so each has to be gathered again
        with torch.device("meta"):
            module = Custom()
        sharded, apply = fz.functional(module, mesh)
        assert fz.evaluate(apply)(sharded, torch.ones(1)).tolist() == [[0, 1, 2]]
        params = fz.unshard(sharded)
    assert_close(
        params["blocks.1.weight"] @ params["blocks.1.weight"].T, torch.diag(torch.tensor([0.0, 4, 4, 4, 4, 4]))
    )
    assert params["blocks.2.bias"].abs().max() <= 0.1 and (params["gain"] == 3).all() and params["steps"] == 0
    assert_equal(params["given.weight"], module.given.weight.data)
    assert module.gain.is_meta


def test_torchs_own_layers(mesh):
    params = fz.unshard(
        born(lambda: nn.Sequential(nn.MultiheadAttention(4, 2), nn.BatchNorm1d(3), nn.LSTM(2, 2)), mesh)[0]
    )
    zeros = {name for name, leaf in params.items() if not leaf.any()}
    assert zeros == {"0.in_proj_bias", "0.out_proj.bias", "1.bias", "1.running_mean", "1.num_batches_tracked"}


def test_a_tensor_that_nothing_initialises_is_named(mesh):
    def make():
        (module := nn.Sequential(nn.Linear(2, 2))).gain = nn.Parameter(torch.ones(2))
        module.mask = nn.Buffer(torch.ones(2, dtype=torch.bool), persistent=False)
        return module

    with pytest.raises(fz.UsageError, match=r"gain\n  mask\n.*reset_parameters"):
        born(make, mesh)


def test_a_tied_embedding_trains_as_one(mesh, stage, tmp_path):
    def make():
        model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, bias=False))
        model[1].weight = model[0].weight
        return model

    params, apply = born(make, mesh)
    trainer = fz.zero(lambda p, x: apply(p, x).sin().mean(), fz.optim.adamw(), mesh, stage=stage)
    state, tokens = trainer.init(params), torch.arange(6)
    w = fz.unshard(params)["0.weight"]
    assert list(params) == list(state.opt_state.mu) == ["0.weight"] and w.abs().max() > 1  # the embedding's scale
    expected = torch.func.grad(lambda w: (w[tokens] @ w.T).sin().mean())(w)
    assert_close(fz.unshard(trainer.gradients(state, tokens)[2]), {"0.weight": expected})
    fz.save(tmp_path, state := trainer.step(state, tokens)[0])
    assert_equal(fz.unshard(fz.load(tmp_path, state)), fz.unshard(state))

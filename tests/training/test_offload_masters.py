"""Under mixed precision, offloading the optimizer takes the float32 master weights off the device too."""

import pytest
import torch

import fzero as fz
from fzero.sharding import offload
from fzero.sharding.sharded import location_of
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.float32
layer = fz.gathered(lambda w, h: torch.tanh(h @ w))


def loss_fn(params, x):
    return layer(params["frozen"], layer(params["w"], x.bfloat16())).float().square().mean()


def first_params():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(6, 6, generator=generator) for name in ("w", "frozen")}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("optimizer", [fz.optim.adamw(0.1), fz.optim.sgd(0.1, 0.9)], ids=["adamw", "sgd"])
@pytest.mark.parametrize("stage", [3, 2, 1, 0])
def test_masters_follow_the_optimizer_and_no_bit_changes(stage, optimizer, tmp_path):
    results = []
    for place in (None, fz.Offload(optimizer=tmp_path)):
        options = {"stage": stage, "precision": "bf16", "frozen": "frozen", "microbatches": 2, "donate": True}
        trainer = fz.zero(loss_fn, optimizer, shared_mesh(data=2), offload=place, **options)
        state = trainer.init(first_params())
        for step in range(3):
            assert [location_of(state.params[name]) for name in ("w", "frozen")] == [place and tmp_path, None]
            state, _ = trainer.step(state, torch.arange(24.0).view(4, 6).cos() + step)
        results.append(fz.tree.flatten(fz.unshard(state)).leaves)
    assert_equal(*results)


def test_stage_3_loads_a_master_once_for_all_its_gathers():
    mesh = shared_mesh(data=2)

    def count_loads(rank):
        original, rank.loads = offload._InHost.start_loading, 0

        def counting(self):
            rank.loads += 1
            return original(self)

        offload._InHost.start_loading, rank.original = counting, original

    def loads(rank):
        offload._InHost.start_loading = rank.original
        return rank.loads

    def loads_of(**options):
        trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, precision="bf16", frozen="frozen", microbatches=3, **options)
        state = trainer.init(first_params())
        each_rank(mesh, count_loads)
        try:
            trainer.gradients(state, torch.ones(6, 6))
        finally:
            counts = each_rank(mesh, loads)
        return counts[0]

    # The others are of the gradient: to add the later microbatches', for its norm, and to unscale it.
    assert loads_of(offload="cpu") == 1 + 4


def test_a_7b_model_at_stage_2_holds_only_its_16_bit_weights():
    params = {"w": torch.empty(7_000_000_000, device="meta")}
    kinds = fz.plan(params, fz.optim.adamw(), ranks=1, stage=2, precision="bf16", offload="cpu").bytes_by_kind
    assert sum(kinds.values()) == kinds["compute copies"] == 14e9

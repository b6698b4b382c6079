"""What crosses between hosts, on a `Mesh(replica=hosts, data=ranks_each)`."""

import collections
import functools
import json

import pytest

import fzero as fz
from tests.support import models
from tests.support.hosts import two_hosts
from tests.support.meshes import each_rank, shared_mesh
from tests.support.processes import output_of
from tests.support.storages import bytes_in_tensors

pytestmark = pytest.mark.sweep

layered = functools.partial(models.mse, layer=fz.gathered(models.layer))


def traffic(**options):
    """How often a step moves w2, by kind and axes."""
    mesh = shared_mesh(replica=2, data=2)
    trainer, batch = fz.zero(layered, fz.optim.sgd(), mesh, **options), models.regression(24, 200)
    state, _ = trainer.step(trainer.init(models.mlp(5, 200)), batch)
    with fz.trace(mesh) as trace:
        trainer.step(state, batch)
    return collections.Counter((x.kind, *x.axes) for x in trace.events if x.rank == 0 and "w2" in x.leaves)


def test_replicas_reduce_once_a_step_and_never_gather(stage):
    counts = traffic(stage=stage, microbatches=3)
    assert [(key[0], count) for key, count in counts.items() if "replica" in key] == [("all_reduce", 1)]


def test_with_hpz_a_weight_crosses_once_a_step_and_is_gathered_again_in_the_host():
    assert traffic(hpz=True, microbatches=3) == {
        ("all_gather", "replica"): 1,
        ("all_gather", "data"): 6,
        ("reduce_scatter", "data"): 3,
        ("reduce_scatter", "replica"): 3,
    }


@pytest.mark.long
def test_with_hpz_a_rank_holds_its_share_of_all_and_no_copy_between_steps():
    mesh, params = shared_mesh(replica=2, data=2), models.mlp(4, 200)
    trainer = fz.zero(layered, fz.optim.sgd(), mesh, hpz=True, donate=True)
    before = each_rank(mesh, lambda rank: bytes_in_tensors())
    state, _ = trainer.step(trainer.init(params), models.regression(8, 200))
    held = [after - first for first, after in zip(before, each_rank(mesh, lambda r: bytes_in_tensors()), strict=True)]
    assert held == pytest.approx([sum(x.nbytes for x in params.values()) / 4] * 4, rel=0.01) and state.step == 1


COUNTING = """
import json, torch, fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from tests.support.hosts import link_bytes

def bytes_a_step(mesh, **options):
    torch.manual_seed(0)
    params, apply = fz.functional(GPT(256, 8, width=256, layers=4, heads=4))
    loss_fn = lambda params, x: next_token_loss(apply(params, x).float(), x)
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, precision=fz.Precision("bf16", grads="bf16"), **options)
    state, counts, tokens = trainer.init(params), [], torch.randint(256, (4, 8))
    for _ in range(4):
        state, metrics = trainer.step(state, tokens)
        counts.append(link_bytes())
    return (counts[-1] - counts[0]) / 3, metrics.loss

with fz.Mesh() as flat, fz.Mesh(replica=2, data=2) as hosts:
    found = {
        "stage 3": bytes_a_step(flat),
        "replicas": bytes_a_step(hosts),
        "hpz": bytes_a_step(hosts, hpz=True),
        "all": bytes_a_step(hosts, hpz=True, quantize=fz.Quantize("int8", "int4")),
    }
    if flat.process_index == 0:
        print(json.dumps(found))
"""


@pytest.mark.long
def test_the_link_carries_at_most_30_percent_of_bf16_stage_3s_bytes(tmp_path):
    (tmp_path / "count.py").write_text(COUNTING)
    with two_hosts() as hosts:
        found = json.loads(output_of(hosts.torchrun(tmp_path / "count.py", ranks_each=2).finish()[0]))
    (usual, loss), (least, _) = found["stage 3"], found["all"]
    print({name: f"{size / 1e6:.2f} MB, {size / usual:.3f}" for name, (size, _) in found.items()})
    assert [other for _, other in found.values()] == pytest.approx([loss] * 4, rel=0.05)
    assert least <= 0.30 * usual

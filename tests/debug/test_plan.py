"""Plans against the ZeRO paper, and against what real ranks hold and send."""

import inspect
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from fzero.sharding.sharded import shard_of
from tests.support import cases, models
from tests.support.meshes import each_rank, shared_mesh
from tests.support.storages import bytes_in_tensors

pytestmark = pytest.mark.sweep

PAPERS = fz.Precision("bf16", grads="bf16")


def meta_gpt(*sizes):
    with torch.device("meta"):
        return fz.functional(GPT(*sizes, heads=1).float())[0]


def test_the_zero_papers_example():
    params = meta_gpt(50_000, 1024, 4096, 35)
    scale = 7.5 / sum(leaf.numel() for leaf in params.values())
    plans = [fz.plan(params, fz.optim.adamw(), ranks=64, stage=s, precision=PAPERS, donate=True) for s in range(4)]
    assert [round(plan.state_bytes * scale, 1) for plan in plans] == [120, 31.4, 16.6, 1.9]
    assert [round(plan.bytes_sent / plans[0].bytes_sent, 3) for plan in plans] == [1, 1, 1, 1.5]
    assert (plans[3].largest_unit, plans[3].largest_unit_bytes) == ("head", 2 * 50_000 * 4096)
    assert "Activations are not counted" in str(plans[3]) and "Activations are not counted" in plans[3]._repr_html_()


@given(cases.cases([torch.float64, torch.float32, torch.bfloat16]), st.sampled_from([None, "bf16"]), st.booleans())
def test_the_state_is_what_init_makes(case, precision, has_muon):
    mesh, params = shared_mesh(**case.axes), cases.params_of(case, cases.initial_values(case))
    _, recipe, hyperparameters = cases.OPTIMIZERS[case.optimizer]
    optimizer = fz.optim.muon() if has_muon else recipe(**hyperparameters)
    options = case.options | {"frozen": cases.frozen_of(case), "precision": precision}
    options["specs"] = None if case.default_specs else cases.specs_of(case)
    state = fz.zero(models.mse, optimizer, mesh, **options).init(params)

    def held(rank, *trees):
        distinct = [{id(x): x for x in fz.tree.flatten(t).leaves if isinstance(x, fz.Sharded)} for t in trees]
        return [sum(shard_of(leaf).nbytes for leaf in leaves.values()) for leaves in distinct]

    offload, plan = options["offload"] or fz.Offload(), fz.plan(params, optimizer, ranks=case.axes, **options)
    kinds = fz.plan(params, optimizer, ranks=case.axes, **options | {"offload": None}).bytes_by_kind
    masters_leave = offload.params or (precision and offload.optimizer)
    assert plan.bytes_by_kind["master weights"] == (0 if masters_leave else kinds["master weights"])
    assert plan.bytes_by_kind["optimizer state"] == (0 if offload.optimizer else kinds["optimizer state"])
    planned = [kinds["master weights"] + kinds["frozen leaves and buffers"], kinds["optimizer state"]]
    assert planned == max(each_rank(mesh, held, state.params, state.opt_state))
    overwrites = options["donate"] and case.optimizer == "adamw" and not has_muon
    assert kinds["second state"] == (0 if overwrites else kinds["master weights"] + kinds["optimizer state"])


@pytest.mark.long
@pytest.mark.parametrize("precision", [None, "bf16", PAPERS], ids=["fp32", "bf16", "the paper's"])
def test_state_bytes_are_within_2_percent_of_a_run(stage, precision):
    """Counted on every storage that the rank's tensors hold, at the end of the first microbatch's backward pass."""

    def loss_fn(params, x):
        vars(fz.runtime.rank.running_rank("a test")).setdefault("held", []).append(bytes_in_tensors())
        return models.forward(params, x.to(params["w0"].dtype), fz.gathered(models.layer)).float().mean()

    params = {name: leaf.float() for name, leaf in models.mlp(128, 256).items()}
    options = {"stage": stage, "precision": precision, "donate": True, "microbatches": 2}
    with fz.Mesh(data=2, device="cpu") as mesh:
        idle = each_rank(mesh, lambda rank: bytes_in_tensors())[0]
        trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, **options)
        trainer.step(trainer.init(params), torch.randn(4, 256))
        measured = max(each_rank(mesh, lambda rank: rank.held[-1])) - idle
    plan = fz.plan(params, fz.optim.adamw(), ranks=2, **options)
    # The paper counts a 16-bit block of each weight at stage 3, which fzero makes only while it is gathered.
    spared = plan.bytes_by_kind["compute copies"] if stage == 3 else 0
    assert measured == pytest.approx(plan.state_bytes - spared, rel=0.02)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"data": 3}, {}),
        ({"data": 2}, {"microbatches": 2, "precision": "bf16", "frozen": "blocks.0.*"}),
        ({"replica": 2, "data": 2}, {"microbatches": 2, "keep_gathered": math.inf}),
        ({"replica": 2, "data": 2}, {"microbatches": 2, "hpz": True}),
        ({"replica": 2, "data": 2}, {"quantize": fz.Quantize("int8", "int8")}),
        ({"replica": 2, "data": 2}, {"hpz": True, "quantize": fz.Quantize("int8", "int4")}),
    ],
    ids=["plain", "frozen", "replicas", "hpz", "quantised", "all of ZeRO++"],
)
def test_bytes_sent_bound_a_traced_step_closely(stage, axes, options):
    mesh, (params, apply) = shared_mesh(**axes), fz.functional(GPT(8, 4, 48, 12, heads=2).float())
    trainer = fz.zero(lambda p, x: next_token_loss(apply(p, x), x), fz.optim.sgd(), mesh, stage=stage, **options)
    state = trainer.init(params)
    with fz.trace(mesh) as trace:
        trainer.step(state, torch.randint(8, (8, 4)))
    plan = fz.plan(state.params, fz.optim.sgd(), ranks=mesh, stage=stage, **options)
    assert 0.95 * plan.bytes_sent < trace.bytes_sent < 1.01 * plan.bytes_sent
    block = sum(leaf.numel() for name, leaf in params.items() if name.startswith("blocks.0."))
    assert plan.largest_unit_bytes == block * (2 if "precision" in options else 4)


def test_it_takes_zeros_options_with_their_defaults():
    options = [
        {name: each.default for name, each in inspect.signature(f).parameters.items() if each.default is not each.empty}
        for f in (fz.plan, fz.zero)
    ]
    assert options[0] == options[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": 0}, "ranks must be"),
        ({"ranks": {"model": 2}}, "axis named 'data'"),
        ({"stage": 4}, "stage must be"),
        ({"params": torch.nn.Linear(2, 2)}, "fz.functional"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"frozen": "x"}, "match no leaf"),
        ({"optimizer": fz.optim.Transform(lambda p: p["w"].sum().item(), print)}, "meta tensors"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.plan(**{"params": {"w": torch.ones(2)}, "optimizer": fz.optim.sgd(), "ranks": 2} | change)

"""`trainer.plan` against what real ranks allocate."""

import functools
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from tests.support import cases, models
from tests.support.launcher import launch
from tests.support.memory import allocated_peak
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.float32

CPUS, GPUS = fz.Mesh.abstract(data=2, device="cpu"), fz.Mesh.abstract(data=2)


def gpt(rows=8, *, device="cpu", layers=3, tokens=64):
    with torch.device(device):
        params, apply = fz.functional(GPT(512, 64, 128, layers, heads=2))
    return lambda params, x: next_token_loss(apply(params, x), x), params, torch.randint(512, (rows, tokens))


def plan_of(loss_fn, params, batch, *consts, mesh=CPUS, optimizer=None, **options):
    return fz.zero(loss_fn, optimizer or fz.optim.adamw(), mesh, **options).plan(params, batch, *consts)


def assert_close_to_a_run(loss_fn, params, batch, *consts, mesh=None, optimizer=None, **options):
    mesh = mesh or shared_mesh(data=2)
    trainer = fz.zero(loss_fn, optimizer or fz.optim.adamw(), mesh, **options)

    def train():
        state = trainer.init(params)
        held = [fz.tree_map(torch.clone, const) for const in consts]  # so that they are allocated here
        for _ in range(2):
            state = trainer.step(state, batch, *held)[0]

    plan = trainer.plan(params, batch, *consts)
    assert plan.peak_bytes == pytest.approx(allocated_peak(mesh, train), rel=0.1)
    return plan


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "options",
    [
        {"remat": True},
        {"microbatches": 4, "donate": True},
        {"precision": "bf16", "keep_gathered": math.inf},
        {"offload": "cpu", "remat": 0.5, "donate": True},
        {"frozen": "blocks.[01].*"},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_peak_is_within_10_percent_of_a_run(stage, options):
    assert_close_to_a_run(*gpt(), stage=stage, **options)


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer",
    [fz.optim.sgd(0.1, momentum=0.9), fz.optim.muon(), fz.optim.lamb(), torch.optim.RMSprop, torch.optim.Adafactor],
    ids=["sgd", "muon", "lamb", "RMSprop", "Adafactor"],
)
def test_the_work_of_any_optimizer_is_counted(optimizer):
    optimizer = fz.optim.from_torch(optimizer, 0.01) if isinstance(optimizer, type) else optimizer
    plan = assert_close_to_a_run(*gpt(rows=2, layers=6, tokens=4), optimizer=optimizer)
    assert plan.bytes_by_kind["updates"] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("module", "batch"),
    [
        (nn.LSTM(32, 64, 2, batch_first=True), torch.ones(32, 64, 32)),
        (
            nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)),
            torch.ones(32, 3, 32, 32),
        ),
        (nn.Embedding(20_000, 64, sparse=True), torch.ones(8, 64).long()),
    ],
    ids=["LSTM", "convolutions", "sparse embedding"],
)
def test_kernels_whose_memory_fake_tensors_do_not_show(module, batch):
    params, apply = fz.functional(module)
    assert_close_to_a_run(lambda p, x: fz.tree.flatten(apply(p, x)).leaves[0].square().mean(), params, batch)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "options",
    [{}, {"remat": True}, {"microbatches": 4}, {"precision": "bf16", "offload": "cpu"}, {"stage": 2}],
    ids=lambda options: " ".join(options),
)
def test_stacked_layers(options):
    def loss_fn(params, x):
        return fz.scan(lambda h, layer: (models.layer(layer["w"], layer["b"], h), None), x, params)[0].square().mean()

    params = {"w": torch.randn(8, 256, 256) / 16, "b": torch.zeros(8, 256)}
    assert_close_to_a_run(loss_fn, params, torch.randn(512, 256), donate=True, **options)


def test_an_optimizer_may_read_a_scalar_of_its_offloaded_state():
    optimizer = fz.optim.from_torch(torch.optim.NAdam, 0.01)
    plan = plan_of(lambda w, x: w.sum(), torch.ones(8), torch.ones(2), mesh=GPUS, optimizer=optimizer, offload="cpu")
    assert plan.bytes_by_kind["optimizer state"] == 0 and plan.offloaded_bytes["cpu"] >= 2 * 4 * 4


@pytest.mark.long
def test_a_sharded_teacher_is_counted():
    mesh, params = shared_mesh(data=2), models.mlp(2, 256)
    teacher = fz.shard(models.mlp(16, 256), fz.P("data"), mesh)

    def loss_fn(params, x, teacher):
        return F.mse_loss(models.forward(params, x), models.forward(teacher, x, fz.gathered(models.layer)))

    plan = assert_close_to_a_run(loss_fn, params, torch.randn(64, 256), teacher)
    assert plan.bytes_by_kind["consts"] == 16 * 257 * 256 * 4 // 2


@given(cases.cases([torch.float64, torch.float32, torch.bfloat16]), st.sampled_from(["cpu", "cuda"]))
def test_any_step_can_be_planned_and_holds_the_state_of_the_static_plan(case, device):
    _, recipe, hyperparameters = cases.OPTIMIZERS[case.optimizer]
    params, optimizer = cases.params_of(case, cases.initial_values(case)), recipe(**hyperparameters)
    options = case.options | {"frozen": cases.frozen_of(case), "specs": cases.specs_of(case)}
    mesh, size = fz.Mesh.abstract(**case.axes, device=device), options.get("microbatch_size")
    batch = cases.make_batch(case, size * mesh.size if size else 24, 0)  # the static plan then counts one microbatch
    plan = plan_of(cases.loss_fn_of(case), params, batch, mesh=mesh, optimizer=optimizer, **options)
    static = fz.plan(params, optimizer, ranks=mesh, **options)
    assert plan.bytes_by_kind["master weights"] <= static.bytes_by_kind["master weights"]
    assert plan.offloaded_bytes.keys() <= static.offloaded_bytes.keys()
    assert plan.bytes_sent == static.bytes_sent and plan.peak_bytes == sum(plan.bytes_by_kind.values()) > 0


def test_the_kinds_at_stage_3_have_no_16_bit_shard_and_the_papers_plan_has_one():
    loss_fn, params, batch = gpt(rows=64, layers=2)
    options = {"precision": "bf16", "donate": True}
    plan = plan_of(loss_fn, params, batch, microbatches=2, **options)
    kinds, half = plan.bytes_by_kind, sum(leaf.numel() for leaf in params.values()) // 2
    assert [kinds[kind] for kind in ("master weights", "optimizer state", "compute copies")] == [4 * half, 8 * half, 0]
    assert kinds["gradients"] >= 4 * half and kinds["activations"] > 10 * kinds["gathered weights"] > 0
    assert plan.microbatch_rows == 16
    static = fz.plan(params, fz.optim.adamw(), ranks=2, **options)
    assert (static.bytes_by_kind["compute copies"], static.peak_bytes) == (2 * half, None)
    assert "activations" in str(plan) and "█" * 15 in str(plan) and "█" * 15 in plan._repr_html_()


@pytest.mark.long
def test_the_plot_reaches_the_peak():
    plan = plan_of(*gpt())
    [axes] = plan.plot().axes
    assert axes.dataLim.ymax * 1e6 == pytest.approx(plan.peak_bytes, rel=0.02)
    assert "activations" in axes.get_legend_handles_labels()[1]
    with pytest.raises(fz.UsageError, match="nothing to plot"):
        fz.plan(torch.ones(2), fz.optim.sgd(), ranks=2).plot()


@pytest.mark.long
def test_meta_sharded_and_plain_params_give_one_plan():
    mesh, (loss_fn, params, batch) = shared_mesh(data=2), gpt()
    meta_loss_fn, meta_params, _ = gpt(device="meta")
    plans = [
        plan_of(loss_fn, params, batch, mesh=mesh),
        plan_of(loss_fn, fz.shard(params, fz.P("data"), mesh), fz.local(batch), mesh=mesh),
        plan_of(meta_loss_fn, meta_params, batch.to("meta")),
        plan_of(meta_loss_fn, meta_params, fz.local(batch[:4])),
    ]
    assert [plan.peak_bytes for plan in plans] == pytest.approx([plans[0].peak_bytes] * 4, rel=1e-3)


@pytest.mark.long
def test_a_70b_llama_on_1024_ranks():
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, use_cache=False, **sizes)
    with torch.device("meta"):
        params, apply = fz.functional(transformers.LlamaForCausalLM(config))
    ids = torch.randint(1000, (1, 4096))
    batch = fz.local({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    options = {"mesh": fz.Mesh.abstract(data=1024), "precision": "bf16", "remat": True, "donate": True}
    plan = plan_of(lambda params, batch: apply(params, **batch).loss, params, batch, **options)
    assert plan.bytes_by_kind["optimizer state"] == pytest.approx(8 * 70.55e9 / 1024, rel=0.01)
    layers_inputs = 80 * 4096 * 8192 * 2
    assert layers_inputs < plan.bytes_by_kind["activations"] < layers_inputs + 4 * 4096 * 128256 * 4


def test_a_gpu_saves_no_attention_matrix_for_dropout_and_bytes_for_its_mask():
    def attention(w, x):
        x = (x * w)[:, None]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).mean()

    def dropouts(w, x):
        return functools.reduce(lambda h, _: F.dropout(h), range(20), x * w).mean()

    w, x = torch.ones(()), torch.ones(2, 1024, 64)
    on_cpus, on_gpus = (plan_of(attention, w, x, mesh=mesh).peak_bytes for mesh in (CPUS, GPUS))
    assert on_cpus > 3 * 4 * 1024**2 > 3 * on_gpus
    saved = [plan_of(dropouts, w, x, mesh=mesh).peak_bytes // x[0].numel() for mesh in (CPUS, GPUS)]
    assert 20 * 4 <= saved[0] <= 20 * 4 + 20 and 20 <= saved[1] <= 20 + 20


@pytest.mark.long
def test_cudas_autocast_applies_to_a_plan_for_gpus():
    def loss_fn(w, x):
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` does nothing without a GPU
        try:
            h = x @ w
            assert h.dtype == torch.get_autocast_dtype("cuda")
        finally:
            torch.set_autocast_enabled("cuda", False)
        assert (x @ w).dtype == torch.float32
        return h.float().mean()

    plan_of(loss_fn, torch.ones(4, 4), torch.ones(2, 4), mesh=GPUS)
    assert not torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_offloaded_state_leaves_a_gpu_but_not_a_cpu_and_no_folder_is_made(tmp_path):
    loss_fn, params, batch = lambda w, x: (x @ w).mean(), torch.ones(1000, 500), torch.ones(2, 1000)
    for mesh, location, stays in ((GPUS, "cpu", False), (CPUS, "cpu", True), (CPUS, tmp_path / "swap", False)):
        plan = plan_of(loss_fn, params, batch, mesh=mesh, offload=fz.Offload(location), donate=True)
        assert plan.offloaded_bytes[str(location)] >= 3 * 10**6 and plan.bytes_by_kind["optimizer state"] == 0
        assert (f"offloaded to {location}" in plan.bytes_by_kind) == stays
    assert not list(tmp_path.iterdir())


def test_a_branch_on_the_batch_is_followed_and_numbers_may_be_reported():
    def loss_fn(w, batch):
        x = batch["x"][batch["mask"] > 0]
        h = (x @ w).repeat(1, 100) if batch["mask"].sum() > 50 else x @ w
        assert torch.isfinite(h).all() and not h.isnan().any()
        hits = F.one_hot(h.argmax(1), h.shape[1]).sum().item()
        return fz.Loss(h.tanh().mean(), len(x), {"hits": 100 * hits / len(x), "text": f"{h.mean():.2f}"})

    peaks = [
        plan_of(loss_fn, torch.ones(8, 100), {"x": torch.ones(200, 8), "mask": torch.arange(200) % every == 0})
        for every in (1, 10)
    ]
    assert peaks[0].peak_bytes > 100 * 100 * 100 * 4 * 2 > 100 * peaks[1].peak_bytes


@pytest.mark.long
def test_inference_mode_in_a_loss_holds_what_no_grad_does():
    def peak(mode):
        def loss_fn(w, x):
            with mode():
                (x @ w).T.reshape(-1).double().sum()
            return w.mean()

        return plan_of(loss_fn, torch.ones(4, 1000), torch.ones(2000, 4)).peak_bytes

    assert peak(torch.inference_mode) == peak(torch.no_grad) > 12e6


@pytest.mark.long
def test_the_largest_ready_made_microbatch_counts_on_whichever_rank():
    def peak(*lengths):
        packs = fz.microbatches([torch.ones(length, 100) for length in lengths])
        return plan_of(lambda w, x: (x * w).exp().mean(), torch.ones(100), packs).peak_bytes

    assert peak(1, 1, 1, 5000) == pytest.approx(peak(5000), rel=0.01)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "read",
    [
        lambda h: h if h.sum() > 0 else -h,
        lambda h: h if 2 * h.sum().item() > 0 else -h,
        lambda h: h if float(h.sum()) > 0 else -h,
        lambda h: h if h.tolist()[0][0] else -h,
        lambda h: h * h.detach().numpy().max(),
        lambda h: h[h > 0],
        lambda h: h[:, : h.argmax()],
        lambda h: h[:, : h.argmax().item()],
        lambda h: h if torch.equal(h, h + 1) else -h,
    ],
    ids=["bool", "item", "float", "tolist", "numpy", "mask", "index", "int", "equal"],
)
def test_a_branch_on_the_weights_is_refused_with_its_line(read):
    with pytest.raises(fz.UsageError, match=r"branches on values.*test_step_plan.py:\d+.*torch.where"):
        plan_of(lambda w, x: read(x @ w).mean(), torch.ones(4, 4), torch.ones(2, 4))


def test_it_leaves_no_trace(capsys):
    mesh, seen, total = shared_mesh(data=2), [], torch.zeros(())

    def loss_fn(w, x):
        loss = F.dropout(x @ w).mean() * random.random() * np.random.rand()
        seen.append(loss.detach()), total.add_(1), print(loss)
        return loss

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    w, x, before = torch.ones(4, 4), torch.ones(2, 4), generators()
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, donate=True)
    sharded, attributes = fz.shard(w, fz.P("data"), mesh), dict(vars(trainer))
    with fz.trace(mesh) as trace:
        trainer.plan(sharded, x)
    assert (generators(), seen, total, capsys.readouterr().out) == (before, [], 0, "")
    assert not trace.events and not trace.headers and vars(trainer) == attributes
    assert torch.equal(fz.unshard(sharded), w)


@pytest.mark.long
def test_no_cache_is_left_with_a_tensor_that_passes_for_real(monkeypatch):
    cache = functools.cache(lambda: (torch.ones(1000, 1000), None))
    monkeypatch.setattr(F, "kept", None, raising=False)

    def loss_fn(w, x):
        F.kept = w * x  # in a library, whose state is not put back
        return (w * cache()[0]).mean()

    plan_of(loss_fn, torch.ones(()), torch.ones(2))
    assert cache()[0].sum() == 1000 * 1000
    with pytest.raises(fz.UsageError, match="has no values"):
        F.kept + 1


@pytest.mark.long
def test_a_launched_process_plans_alone():
    def program(number):
        mesh = fz.Mesh(device="cpu")
        trainer = fz.zero(models.mse, fz.optim.adamw(), mesh)
        state, batch = trainer.init(models.mlp()), models.regression()
        plan = trainer.plan(state.params, fz.local(batch)) if number else None
        return plan and plan.microbatch_rows, trainer.step(state, batch)[1].loss

    (_, first), (rows, second) = launch(program, 2)
    assert rows == 7 and first == second


@pytest.mark.long
def test_bad_input():
    trainer, w = fz.zero(lambda w, x: (x @ w).mean(), fz.optim.sgd(), CPUS), torch.ones(4)
    counter = itertools.count()
    for call, message in [
        (lambda: trainer.init(w), "Mesh.abstract"),
        (lambda: trainer.plan(nn.Linear(2, 2), w), "fz.functional"),
        (lambda: trainer.plan(fz.State(w, (), 0), w), "state.params"),
        (lambda: trainer.plan(w, (w, w[:2])), "unequal numbers of rows"),
        (lambda: plan_of(lambda w, x: w.sum() * next(counter), w, w), "iterator"),
        (lambda: plan_of(lambda w, x: w * x.sum(), w, w), "scalar"),
        (lambda: plan_of(lambda w, x: (w * 2).data_ptr(), w, w), "custom_op"),
        (lambda: fz.Mesh.abstract(), "size of each axis"),
        (lambda: fz.Mesh.abstract(data=2, device="tpu"), "device must be"),
    ]:
        with pytest.raises(fz.Error, match=message):
            call()
    with pytest.raises(RuntimeError, match=r"size|shape|dim"):  # the loss's own error
        trainer.plan(w, torch.ones(2, 3))

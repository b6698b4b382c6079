import gc
import warnings

import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import models
from tests.support.checks import assert_equal
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.sweep


@pytest.fixture(autouse=True)
def _float32(_seeded_float64):
    torch.set_default_dtype(torch.float32)


def linear(w, x):
    return (w * x.to(w.dtype)).sum(-1).mean()


@pytest.mark.sweep(1)
@pytest.mark.parametrize("ranks", [1, 3])
def test_accumulation_is_fp32_by_default(stage, ranks):
    def total(precision):
        trainer = fz.zero(
            linear, fz.optim.sgd(), shared_mesh(data=ranks), stage=stage, microbatches=65, precision=precision
        )
        x = torch.tensor([256.0, *[0.5] * 64]).repeat(ranks)[:, None]
        return 65 * fz.unshard(trainer.gradients(trainer.init(torch.ones(1)), x)[2]).item()

    assert total("bf16") == pytest.approx(288, rel=1e-6)
    assert total(fz.Precision("bf16", grads="bf16")) < 260


def test_masters_keep_updates_that_16_bits_would_lose(mesh, stage):
    trainer = fz.zero(linear, fz.optim.sgd(2.0**-12), mesh, stage=stage, precision="bf16")
    state, _ = trainer.step(trainer.init(torch.ones(4, dtype=torch.bfloat16)), torch.ones(4, 4))
    assert_equal(fz.unshard(state.params), torch.full((4,), 1 - 2.0**-12))


def test_what_is_cast(mesh, stage):
    def loss_fn(params, batch, teacher):
        dtypes = {name: str(leaf.dtype) for name, leaf in (params | {"x": batch, "teacher": teacher["w"]}).items()}
        return fz.Loss(params["w"].sum(), aux=dtypes | {"teacher's gate": str(teacher["gate"].dtype)})

    params = {name: torch.ones(3) for name in ("w", "gate", "base", "bn.weight")} | {"ids": torch.arange(3)}
    params["bn.running_mean"] = nn.Buffer(torch.ones(3))
    precision = fz.Precision("bf16", keep_fp32="gate")
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage, frozen="base", precision=precision)
    state = trainer.init(params)
    seen = trainer.step(state, torch.ones(3), state.params)[1].aux
    assert {name for name, dtype in seen.items() if dtype == "torch.bfloat16"} == {"w", "base", "teacher"}


def test_an_overflow_on_one_rank_skips_halves_the_scale_and_holds_the_schedule(mesh, stage):
    precision = fz.Precision("fp16", loss_scale=1024, growth_interval=2)
    trainer = fz.zero(linear, fz.optim.sgd(lambda n: 10.0**-n), mesh, stage=stage, precision=precision, donate=True)
    state, history = trainer.init(torch.zeros(1)), []
    for last in (1, 601, 1, 1, 1):
        state, metrics = trainer.step(state, torch.tensor([[1.0], [1.0], [last]]))
        history.append((metrics.skipped, state.step, state.loss_scale.scale))
    assert history == [(False, 1, 1024), (True, 1, 512), (False, 2, 512), (False, 3, 1024), (False, 4, 1024)]
    assert fz.unshard(state.params).item() == pytest.approx(-1.111)


def test_hysteresis_forgives_the_first_overflows_after_each_doubling(mesh):
    precision = fz.Precision("fp16", loss_scale=1024, growth_interval=2, hysteresis=2)
    trainer = fz.zero(linear, fz.optim.sgd(), mesh, precision=precision)
    state, scales = trainer.init(torch.zeros(1)), []
    for last in (6001, 1, 6001, 6001, 1, 1, 6001, 6001):
        state, metrics = trainer.step(state, torch.tensor([[1.0], [1.0], [last]]))
        assert metrics.skipped == (last > 1)
        scales.append(state.loss_scale.scale)
    assert scales == [1024, 1024, 512, 256, 256, 512, 512, 256]
    _, grad = fz.value_and_grad(linear, precision=precision)(state.params, torch.full((3, 1), 4000.0))
    assert fz.unshard(grad).item() == pytest.approx(4000, rel=1e-3)


def test_the_scale_saves_small_gradients_and_is_not_in_the_result(mesh):
    def loss_fn(w, x):
        return fz.Loss(w.float().sum() * 1e-8, weight=5000)

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, precision="fp16")
    _, metrics, grads = trainer.gradients(trainer.init(torch.ones(1)), torch.ones(3))
    assert (fz.unshard(grads).item(), metrics.grad_norm) == pytest.approx((1e-8, 1e-8), rel=2e-3)


def test_a_large_weight_does_not_act_as_a_loss_scale(mesh):
    trainer = fz.zero(lambda w, x: fz.Loss(24 * w.float().sum(), weight=2**20), fz.optim.sgd(), mesh)
    assert trainer.step(trainer.init(torch.ones(1, dtype=torch.float16)), torch.ones(3))[1].grad_norm == 24


def test_the_search_for_a_scale_does_not_warn(mesh):
    trainer = fz.zero(linear, fz.optim.sgd(), mesh, precision="fp16")
    state = trainer.init(torch.zeros(1))
    with warnings.catch_warnings(action="error"):
        while not state.step:
            state, _ = trainer.step(state, torch.full((3, 1), 4000.0))
    assert state.loss_scale.scale == 64


@pytest.mark.long
@pytest.mark.parametrize(
    ("grads", "stage", "replicated", "sharded"),
    [
        *(("bf16", 0, 16, 0), ("bf16", 1, 4, 12), ("bf16", 2, 2, 14), ("bf16", 3, 0, 16)),
        *(("fp32", 0, 18, 0), ("fp32", 1, 6, 12), ("fp32", 2, 2, 16), ("fp32", 3, 0, 18)),
    ],
)
def test_the_bytes_a_parameter_at_the_end_of_backward(grads, stage, replicated, sharded):
    """Counted on every storage that the rank's tensors hold, when the first microbatch gets its gradient."""

    def held():
        tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta]
        storages = {x.untyped_storage() for x in tensors if not hasattr(x, "source")}
        return sum({torch._C._storage_address(torch.empty(0).set_(s)): s.nbytes() for s in storages}.values())

    def loss_fn(params, x):
        rank = fz.runtime.rank.running_rank("a test")
        x.requires_grad_().register_hook(lambda grad: vars(rank).setdefault("held", []).append(held()))
        return models.forward(params, x.bfloat16(), fz.gathered(models.layer)).float().mean()

    with fz.Mesh(data=2, device="cpu") as mesh:
        idle = each_rank(mesh, lambda rank: held())[0]
        precision = fz.Precision("bf16", grads=grads)
        trainer = fz.zero(
            loss_fn, fz.optim.adamw(), mesh, stage=stage, precision=precision, donate=True, microbatches=2
        )
        state = trainer.init(params := models.mlp(24, 256))
        for _ in range(2):
            state, _ = trainer.step(state, torch.randn(4, 256))
        measured = (max(each_rank(mesh, lambda rank: rank.held[-2])) - idle) / sum(x.numel() for x in params.values())
    bound, in_flight = replicated + sharded / 2, 0.5  # a layer or two of the 24 are on their way
    assert bound - 1.2 < measured < bound + in_flight * (stage == 2) + 0.01


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fz.Precision("int8"), 'must be "bf16", "fp16" or "fp32"'),
        (lambda: fz.Precision("bf16", grads="fp16"), "grads must be"),
        (lambda: fz.Precision("fp16", loss_scale=0), "loss_scale must be"),
        (lambda: fz.Precision("bf16", keep_fp32=3), "keep_fp32 must be globs"),
    ],
)
def test_bad_precisions(make, message):
    with pytest.raises(fz.UsageError, match=message):
        make()


def test_bad_states(mesh):
    with pytest.raises(fz.UsageError, match="keep_fp32 has patterns"):
        fz.zero(linear, fz.optim.sgd(), mesh, precision=fz.Precision("bf16", keep_fp32="nrom")).init(torch.ones(3))
    state = fz.zero(linear, fz.optim.sgd(), mesh).init(torch.ones(3, dtype=torch.bfloat16))
    with pytest.raises(fz.UsageError, match="master weights must be float32"):
        fz.zero(linear, fz.optim.sgd(), mesh, precision="bf16").step(state, torch.ones(3, 3))

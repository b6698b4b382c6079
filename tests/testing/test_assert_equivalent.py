"""`assert_equivalent` passes what is right, and says what is wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.testing import assert_equivalent
from tests.support import models

QUICK = {"ranks": 2, "stages": 3}


@pytest.mark.long
def test_a_right_loss_passes_with_the_defaults():
    assert assert_equivalent(models.mse, models.mlp(), models.regression()) is None


@pytest.mark.sweep(1)
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_a_module_with_options_consts_and_an_optimizer(mesh, precision):
    module = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4)).float()
    (params, apply), teacher = fz.functional(module, mesh), fz.functional(module, mesh)[0]

    def loss_fn(params, batch, teacher, scale):
        return (apply(params, batch["x"]) - scale * apply(teacher, batch["y"])).float().square().mean()

    options = {"microbatches": 2, "frozen": "0.bias", "clip_norm": 0.1, "precision": precision, "donate": True}
    batch = {name: column.float() for name, column in models.regression().items()}
    result = assert_equivalent(
        loss_fn, params, batch, consts=(teacher, 2), optimizer=fz.optim.muon(), **QUICK, **options
    )
    assert result is None


@pytest.mark.long
def test_hpz_and_offload(tmp_path):
    options = {"hpz": True, "offload": fz.Offload("cpu", tmp_path)}
    assert assert_equivalent(models.mse, models.mlp(), models.regression(), ranks=(3, 4), stages=3, **options) is None


def test_quantised_communication_needs_a_tolerance_and_is_held_to_it():
    arguments, options = (models.mse, models.mlp(), models.regression()), {"quantize": fz.Quantize(grads="int8")}
    with pytest.raises(fz.UsageError, match="tolerance="):
        assert_equivalent(*arguments, **QUICK, **options)
    with pytest.raises(fz.testing.NotEquivalentError, match="the gradient of"):
        assert_equivalent(*arguments, tolerance=1e-6, **QUICK, **options)
    assert assert_equivalent(*arguments, tolerance=0.02, **QUICK, **options) is None


@pytest.mark.long
def test_a_sum_is_named_with_its_leaves_stage_ranks_and_factor():
    with pytest.raises(AssertionError) as caught:
        assert_equivalent(
            lambda p, x: (x @ p["w"]).square().sum(),
            {"w": torch.ones(2), "unused": torch.ones(2)},
            torch.ones(6, 2),
            stages=(0, 3),
        )
    rows = [line.split() for line in str(caught.value).splitlines() if "gradient of" in line]
    expected = [
        (stage, ranks, "w", error, ratio)
        for ranks, error, ratio in (("2", "12", "0.5"), ("3", "16", "0.3333"))
        for stage in ("0,", "3,")
    ]
    assert [(row[1], row[2], row[7], row[8], row[10]) for row in rows] == expected
    assert isinstance(caught.value, fz.Error) and "depends on how the batch is cut" in str(caught.value)


def test_a_mean_over_tokens_needs_its_weight():
    def mean(w, x):
        return (w * x).square().sum() / (x != 0).sum()

    arguments = torch.ones(2), torch.tensor([[1.0, 0], [0, 0], [2, 3], [4, 5]])
    with pytest.raises(fz.testing.NotEquivalentError, match="weight=tokens"):
        assert_equivalent(mean, *arguments, **QUICK)
    assert_equivalent(lambda w, x: fz.Loss(mean(w, x), (x != 0).sum()), *arguments, **QUICK)


def test_a_small_error_in_one_leaf_at_one_stage():
    def loss_fn(params, batch):
        error = 1e-6 * ("Placeholder" in repr(params["b1"]))
        return models.mse(params, batch) + error * (params["b1"] - params["b1"].detach()).sum()

    arguments = loss_fn, models.mlp(), models.regression()
    with pytest.raises(AssertionError) as caught:
        assert_equivalent(*arguments, ranks=2)
    assert [line.split()[:9] for line in str(caught.value).splitlines()[2:]] == [
        ["stage", "3,", "2", "ranks", "the", "gradient", "of", "b1", "1e-06"]
    ]
    assert_equivalent(*arguments, tolerance=1e-4, **QUICK)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_small_update_that_depends_on_the_mesh(precision):
    def update(grads, state, params):
        on_a_rank = fz.runtime.rank.on_a_rank()
        return fz.tree.map_leaves(lambda grad: -1e-4 * grad * (1 + on_a_rank), grads), state

    options = {"optimizer": fz.optim.Transform(lambda p: (), update), "precision": precision, **QUICK}
    with pytest.raises(AssertionError, match="the update of w"):
        assert_equivalent(lambda p, x: (p["w"] * x).mean(), {"w": torch.ones(3).float()}, torch.ones(4, 3), **options)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("layer", "error"), [(nn.Dropout(), fz.UsageError), (nn.BatchNorm1d(4), AssertionError)])
def test_dropout_and_batch_norm_are_compared_by_piece(layer, error):
    params, apply = fz.functional(nn.Sequential(nn.Linear(4, 4), layer).double())
    arguments = lambda p, b: F.mse_loss(apply(p, b["x"]), b["y"]), params, models.regression(12)
    with pytest.raises(error, match="by_piece=True"):
        assert_equivalent(*arguments, **QUICK)
    assert_equivalent(*arguments, by_piece=True, microbatches=2, seed=5, **QUICK)


def test_a_loss_that_cancels_to_zero_passes():
    def loss_fn(w, batch):
        return -((batch["x"] @ w - (batch["x"] @ w).detach()).exp() * batch["advantage"]).mean()

    advantage = torch.randn(9).float()
    batch = {"x": torch.randn(9, 2).float(), "advantage": advantage - advantage.mean()}
    assert assert_equivalent(loss_fn, torch.ones(2).float(), batch, ranks=3, stages=3) is None


def test_a_loss_with_collectives():
    def loss_fn(w, x):
        return ((x @ w) @ fz.all_gather(x @ w, "data").T).sin().mean()

    assert assert_equivalent(loss_fn, torch.randn(3, 2), torch.randn(5, 3), **QUICK) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": ()}, "nothing would be checked"),
        ({"stages": (0, 4)}, "stage must be"),
        ({"stage": 3}, "does not take"),
        ({"consts": torch.ones(2)}, "must be a tuple"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"loss_fn": lambda w, x: 0 * w.sum()}, "all zero"),
        ({"loss_fn": lambda w, x: w.sum() / 0}, "not finite"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(fz.UsageError, match=message):
        assert_equivalent(**{"loss_fn": lambda w, x: w.sum(), "params": torch.ones(2), "batch": torch.ones(2)} | change)


def counting(params, x, mark=lambda count: count):
    params["seen"] += len(x)
    return fz.Loss((params["w"] * x).mean(), aux={"positive": mark((x > 0).sum()), "names": ["a"] * len(x)})


def test_averaged_counts_are_named_in_buffers_and_in_the_aux():
    arguments = {"w": torch.ones(()), "seen": nn.Buffer(torch.tensor(0))}, torch.tensor([1.0, 2, 3, -4])
    with pytest.raises(fz.testing.NotEquivalentError, match=r"(?s)the buffer seen +2 .*aux\.positive +1\.5 .*fz\.Sum"):
        assert_equivalent(counting, *arguments, **QUICK)
    options = {"buffers": {"seen": "sum"}, "microbatches": 2, **QUICK}
    for by_piece in (False, True):
        assert_equivalent(lambda *args: counting(*args, mark=fz.Sum), *arguments, by_piece=by_piece, **options)


def test_a_buffer_that_a_step_loses_is_named():
    def loss_fn(params, x):
        if "Placeholder" not in repr(params["w"]):
            params["centre"] += x.mean()
        return (params["w"] * x).mean()

    with pytest.raises(fz.testing.NotEquivalentError, match="the buffer centre"):
        assert_equivalent(
            loss_fn, {"w": torch.ones(4), "centre": nn.Buffer(torch.zeros(()))}, torch.ones(2, 4), **QUICK
        )


def test_sums_labels_and_ready_made_microbatches_pass():
    def cross_entropy(w, batch):
        return F.cross_entropy(batch["x"] * w, batch["y"])

    w, batch = torch.randn(3), {"x": torch.randn(5, 3), "y": torch.tensor([-100, -100, 0, 2, 1])}
    packs = fz.microbatches([{name: x[rows] for name, x in batch.items()} for rows in ([0, 2], [1], [3, 4])])
    for given in (batch, packs):
        assert_equivalent(cross_entropy, w, given, **QUICK)
        assert_equivalent(lambda w, b: fz.Sum((b["x"] @ w).sin().sum()), w, given, **QUICK)

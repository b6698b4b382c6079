"""Each error names the cause and the fix. The shared mesh goes on to serve the other tests."""

import types

import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import models
from tests.support.checks import assert_equal
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "stage must be 0, 1, 2 or 3"),
        ({"stage": "3"}, "stage must be an integer"),
        ({"stage": True}, "stage must be an integer"),
        ({"microbatches": 0}, "microbatches must be an integer of at least 1"),
        ({"clip_norm": 0}, "clip_norm must be a finite number above 0"),
        ({"clip_norm": float("nan")}, "clip_norm must be"),
        ({"frozen": 3}, "frozen must be globs"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"donate": "yes"}, "donate must be True or False"),
        ({"precision": "fp4"}, "precision"),
        ({"compile": "max-autotune"}, "compile must be True or False"),
        ({"keep_gathered": -1}, "keep_gathered, in bytes"),
        ({"keep_gathered": True}, "keep_gathered, in bytes"),
        ({"keep_gathered": "1 GB"}, "keep_gathered, in bytes"),
        ({"remat": 2}, "remat must be True, False or the share"),
        ({"remat": "full"}, "remat must be"),
        ({"remat": float("nan")}, "remat must be"),
        ({"offload": 3}, "offload"),
        ({"offload": "nvme"}, r"fz.Offload\(optimizer="),
        ({"hpz": 2}, "hpz must be True or False"),
        ({"hpz": True}, r"fz.Mesh\(replica=hosts"),
        ({"quantize": "int8"}, r"fz.Quantize\(weights="),
        ({"loss_fn": None}, "loss_fn must be a function"),
        ({"optimizer": torch.optim.SGD}, r"fz.optim.adamw\(3e-4\)"),
        ({"mesh": 2}, "mesh must be a fz.Mesh"),
    ],
)
def test_options(mesh, options, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.zero(**{"loss_fn": models.mse, "optimizer": fz.optim.sgd(), "mesh": mesh} | options)


def test_a_mesh_without_a_data_axis():
    with pytest.raises(fz.UsageError, match="axis named 'data'"):
        fz.zero(models.mse, fz.optim.sgd(), shared_mesh(model=1))


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (models.mlp, {"specs": fz.P(None, "data")}, r"b0: .*more entries.*\n  b1: .*\n.*fz.partition"),
        (models.mlp, {"specs": fz.P("dta")}, r"(?s)b0: .*'dta'.*b1.*w0.*w1"),
        (models.mlp, {"specs": {"w0": fz.P(), "w9": fz.P()}}, r"(?s)b0: has no spec.*w9: a spec for no leaf"),
        (models.mlp, {"frozen": ["w*", "embed"]}, "match no leaf:\n  'embed'"),
        (lambda: nn.Linear(2, 2), {}, "fz.functional"),
        (lambda: {"a": (w := torch.ones(2, 2)), "b": w.T}, {}, "share memory.*\n  b and a"),
        (dict, {}, "no tensor"),
        (lambda: {"z": nn.Parameter(torch.ones(2, dtype=torch.complex64))}, {}, "Complex.*\n  z"),
    ],
)
def test_params(mesh, params, options, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.zero(models.mse, fz.optim.sgd(), mesh, **options).init(params())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4, 4), "y": torch.ones(3, 4)}, "x: 4 rows\n  y: 3 rows\n.*consts"),
        ({"x": fz.local(torch.ones(4, 4)), "y": torch.ones(4, 4)}, "Only part of the batch.*\n  y"),
        ({"x": torch.ones(3, 4), "lengths": [1, 2, 3]}, "would not be cut:\n  lengths"),
        ({"ids": [[1, 2], [3, 4]]}, "would not be cut:\n  ids"),
        ({"x": types.SimpleNamespace(ids=torch.ones(4))}, "x: SimpleNamespace"),
    ],
)
def test_batches(mesh, batch, message):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
    with pytest.raises(fz.UsageError, match=message):
        trainer.step(trainer.init(models.mlp()), batch)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda p, x: p["w"] * x, r"scalar.*shape \(3,\).*\.mean\(\)"),
        (lambda p, x: (p["w"].sum(), {}), r"not a tuple.*fz.Loss"),
        (lambda p, x: None, "not a NoneType"),
        (lambda p, x: p["w"].argmax(), "floating-point"),
        (lambda p, x: fz.Loss(p["w"].sum(), weight=-1), "weight must be"),
        (lambda p, x: fz.Loss(p["w"].sum(), weight=torch.ones(2)), "weight must be"),
        (lambda p, x: fz.Loss(p["w"].sum(), aux={str(x.item()): 1}), "aux has other leaves"),
        (lambda p, x: p["w"].sum().backward(), r"called .backward\(\), which reached w"),
        (lambda p, x: p["w"].detach().mul_(2).sum(), "changed w in place"),
        (lambda p, x: fz.gathered(lambda w: w.detach().mul_(2).sum())(p["w"]), "changed w in place"),
        (lambda p, x: p["w"].data.mul_(2).sum(), "changed w in place"),
        (lambda p, x: fz.gathered(lambda w: w.data.mul_(2).sum())(p["w"]), "changed w in place"),
        (lambda p, x: setattr(p["w"], "data", x), "changed the .data"),
        (lambda p, x: fz.psum(p["w"].sum(), "model"), "'model' is not an axis"),
    ],
)
@pytest.mark.parametrize("stage", [0, 3])
def test_losses(mesh, stage, loss_fn, message):
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, donate=True)
    state = trainer.init({"w": torch.ones(3)})
    with pytest.raises(fz.UsageError, match=message):
        trainer.step(state, torch.arange(3.0))
    assert_equal(fz.unshard(state.params), {"w": torch.ones(3)})


def test_labels_passed_after_the_batch_get_a_hint(mesh):
    trainer = fz.zero(lambda w, x, y: (x @ w - y).square().mean(), fz.optim.sgd(), mesh)
    state, x = trainer.init(torch.ones(2)), torch.ones(6, 2)
    with pytest.raises(fz.RankError, match=r"(?s)must match the size.*trainer.step\(state, \(x, y\)\)"):
        trainer.step(state, x, torch.ones(6))
    with pytest.raises(fz.RankError, match="must match the size") as other:
        trainer.step(state, x, torch.ones(5))
    assert "never split" not in str(other.value)


def test_loading_sharded_weights_into_a_module_says_to_unshard(mesh):
    model = torch.nn.Linear(2, 3)
    with pytest.raises((AttributeError, RuntimeError), match=r"fz\.unshard"):
        model.load_state_dict(fz.shard(model.state_dict(), fz.P("data"), mesh))


def test_a_loss_that_closes_over_sharded_weights(mesh):
    teacher = fz.shard(torch.ones(3), fz.P("data"), mesh)
    trainer = fz.zero(lambda w, x: torch.dot(w, teacher), fz.optim.sgd(), mesh)
    with pytest.raises(fz.UsageError, match="as a const"):
        trainer.step(trainer.init(torch.ones(3)), torch.ones(3))


def test_a_returned_state_that_is_edited_in_place_is_checked_again(mesh):
    trainer, batch = fz.zero(models.mse, fz.optim.adamw(), mesh), models.regression()
    state, _ = trainer.step(trainer.init(models.mlp()), batch)
    with pytest.raises(fz.UsageError, match=r"state\.step"):
        trainer.step(state._replace(step=-1), batch)
    for leaf in (torch.ones(5), fz.shard(torch.ones(5), fz.P("data"), mesh)):
        state.params["b0"] = leaf
        with pytest.raises(fz.UsageError, match=r"mu.b0: has shape \(4,\), not \(5,\)"):
            trainer.step(state, batch)


def test_states_and_gradients_that_do_not_match(mesh):
    trainer, params, batch = fz.zero(models.mse, fz.optim.adamw(), mesh), models.mlp(), models.regression()
    state = trainer.init(params)
    with pytest.raises(fz.UsageError, match=r"trainer.init"):
        trainer.step(params, batch)
    with pytest.raises(fz.UsageError, match="no field 'weights'"):
        state.replace(weights=params)
    with pytest.raises(fz.UsageError, match=r"(?s)mu.b0: has shape \(4,\), not \(5,\).*nu.w1"):
        trainer.step(state.replace(params=models.mlp(width=5)), batch)
    with pytest.raises(fz.UsageError, match=r"mu.w0: unexpected"):
        fz.zero(models.mse, fz.optim.adamw(), mesh, frozen="w0").step(state, batch)
    with pytest.raises(fz.UsageError, match="does not belong to this optimizer"):
        fz.zero(models.mse, fz.optim.sgd(), mesh).step(state, batch)
    with pytest.raises(fz.UsageError, match="another mesh"):
        fz.zero(models.mse, fz.optim.adamw(), shared_mesh(data=2)).step(state, batch)
    with pytest.raises(fz.UsageError, match=r"(?s)w9: unexpected.*b0: missing.*b1: float64\[2\], for float64\[4\]"):
        trainer.apply_gradients(state, {"w0": params["w0"], "w1": params["w1"], "w9": 0, "b1": torch.ones(2)})


@pytest.mark.parametrize(
    ("init", "update", "message"),
    [
        (lambda p: (), lambda g, s, p: g, r"must return \(updates, opt_state\)"),
        (lambda p: (), lambda g, s, p: ({"w": torch.ones(())}, s), "w: not a tensor shaped like"),
        (lambda p: (), lambda g, s, p: (g, (g,)), "changed the structure"),
        (lambda p: {"rows": p["w"].sum(1)}, lambda g, s, p: (g, s), "not shaped like a parameter:\n  rows"),
    ],
)
def test_optimizers(mesh, init, update, message):
    trainer = fz.zero(lambda p, x: p["w"].sum(), fz.optim.Transform(init, update, elementwise=True), mesh)
    with pytest.raises(fz.UsageError, match=message):
        trainer.step(trainer.init({"w": torch.ones(3, 2)}), torch.ones(3))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_complex_leaf_is_not_left_untrained(mesh, is_sharded):
    def loss_fn(params, x):
        return (params["w"] * params["z"].imag * x).mean()

    params = {"w": torch.ones(3), "z": torch.full([3], 6j)}
    params = fz.shard(params, fz.P("data"), mesh) if is_sharded else params
    with pytest.raises(fz.UsageError, match=r"Complex.*\n  z\n.*frozen="):
        fz.zero(loss_fn, fz.optim.sgd(1.0), mesh).init(params)
    trainer = fz.zero(loss_fn, fz.optim.sgd(1.0), mesh, frozen="z")
    state, _ = trainer.step(trainer.init(params), torch.ones(3, 3))
    torch.testing.assert_close(fz.unshard(state.params), {"w": -torch.ones(3), "z": torch.full([3], 6j)})

"""optax's loop on sharded trees gives what a trainer's steps give."""

import pytest
import torch
from torch import nn

import fzero as fz
from tests.support import models
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

optim = fz.optim


def clipped_by_tree(grads, state, params):
    return fz.tree_map(lambda g: -0.1 * g / (1 + fz.global_norm(grads)), grads), state


def momentum(grads, momenta, params):
    momenta = fz.tree_map(lambda m, g: 0.9 * m + g, momenta, grads)
    return fz.tree_map(lambda m: -0.1 * m, momenta), momenta


def noisy(grad, state, param):
    return grad + torch.randn_like(grad), state


OPTIMIZERS = {
    "sgd": lambda: optim.sgd(optim.linear_schedule(0.1, 0.01, 3), 0.9, weight_decay=0.1, lr_scale={"b*": 0.5}),
    "adamw": lambda: optim.adamw(0.1, eps=1e-3, mask=lambda path, leaf: leaf.ndim > 1),
    "muon": lambda: optim.muon(0.1),
    "from_torch": lambda: optim.from_torch(torch.optim.SGD, 0.1, momentum=0.9),
    "whole tree": lambda: optim.Transform(lambda params: (), clipped_by_tree),
    "elementwise": lambda: optim.Transform(lambda p: fz.tree_map(torch.zeros_like, p), momentum, elementwise=True),
    "partition": lambda: optim.partition({"w": optim.lamb(0.1), "rest": optim.lion(0.01)}, {"w*": "w", "*": "rest"}),
    "masked": lambda: optim.chain(optim.masked(optim.ema(0.5), "w*"), optim.sgd(0.1), optim.params_ema(0.5)),
    "adafactor": lambda: optim.adafactor(0.1),
    "torch's adafactor": lambda: optim.from_torch(torch.optim.Adafactor, 0.1),
    "noisy": lambda: optim.chain(optim.per_leaf(lambda param: (), noisy), optim.sgd(0.1)),
}


def model():
    params = models.mlp()
    extras = {"fixed": nn.Parameter(torch.randn(4), requires_grad=False), "mean": nn.Buffer(torch.randn(4))}
    return params | extras | {"w_tied": params["w0"], "gain": torch.tensor(1.5), "steps": torch.tensor(2)}


def loss_fn(params, batch):
    hidden = models.forward({name: params[name] for name in ("w0", "b0", "w1", "b1")}, batch["x"] - params["mean"])
    return (params["gain"] * hidden @ params["w_tied"] + params["fixed"] - batch["y"]).square().mean()


def sharded(params, mesh):
    return fz.shard(params, fz.partition(params, mesh), mesh)


def loop(optimizer, params, opt_state, batches, **options):
    for batch in batches:
        updates, opt_state = optimizer.update(fz.grad(loss_fn, **options)(params, batch), opt_state, params)
        params = optim.apply_updates(params, updates)
    return params, opt_state


def steps(trainer, state, batches):
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return state


def assert_same(ours, theirs):
    ours, theirs = (fz.tree.flatten(fz.unshard(tree)) for tree in (ours, theirs))
    assert ours.paths == theirs.paths
    for one, other in zip(ours.leaves, theirs.leaves, strict=True):
        if isinstance(one, str):
            assert one == other
        else:
            assert_close(one, other)


def paths_of_tensors(tree):
    flat = fz.tree.flatten(tree)
    return [path for path, leaf in zip(flat.paths, flat.leaves, strict=True) if isinstance(leaf, fz.Sharded)]


def test_the_loop_gives_torchs_result(mesh):
    params, batches = model(), [models.regression() for _ in range(3)]
    optimizer, start = optim.sgd(0.1, 0.9, weight_decay=0.1), sharded(params, mesh)
    result, _ = loop(optimizer, start, optimizer.init(start), batches)
    assert_equal(fz.unshard(start), params)
    assert result["w0"] is result["w_tied"] and all(result[name] is start[name] for name in ("fixed", "mean", "steps"))

    trained = [params[name].requires_grad_() for name in ("w0", "b0", "w1", "b1", "gain")]
    reference = torch.optim.SGD(trained, 0.1, 0.9, weight_decay=0.1)
    for batch in batches:
        reference.zero_grad()
        loss_fn(params, batch).backward()
        reference.step()
    assert_close(fz.unshard(result), params)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("frozen", [None, ["b1", "w_tied"]], ids=["all", "frozen"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_loop_gives_a_trainers_result_and_state(mesh, name, frozen):
    optimizer, params, batches = OPTIMIZERS[name](), sharded(model(), mesh), [models.regression() for _ in range(3)]
    trainer = fz.zero(loss_fn, optimizer, mesh, frozen=frozen)
    halfway = steps(trainer, trainer.init(params), batches[:2])
    end = steps(trainer, halfway, batches[2:])

    first = optimizer.init(params)
    params, opt_state = loop(optimizer, params, first, batches[:2], frozen=frozen)
    assert_same(params, halfway.params)
    assert paths_of_tensors(opt_state) == paths_of_tensors(first)  # so that a checkpoint loads into a first state
    ours = halfway.replace(params=params, opt_state=opt_state)
    assert_same(steps(trainer, trainer.adopt(ours) if frozen else ours, batches[2:]), end)
    assert_same(loop(optimizer, halfway.params, halfway.opt_state, batches[2:], frozen=frozen), end[:2])


def test_a_leaf_without_a_gradient_keeps_its_momentum_as_in_torch(mesh):
    plain = {"a": torch.zeros(4, requires_grad=True), "b": torch.zeros(5, requires_grad=True)}
    optimizer, reference = optim.sgd(0.1, 0.9), torch.optim.SGD(plain.values(), 0.1, 0.9)
    params = sharded(plain, mesh)
    opt_state = optimizer.init(params)
    for resting in (None, "a", "b", None):
        grads = {name: None if name == resting else torch.randn(leaf.shape) for name, leaf in plain.items()}
        given = (sharded(grads, mesh), opt_state) if resting == "b" else (grads, opt_state, params)
        updates, opt_state = optimizer.update(*given)
        params = optim.apply_updates(params, updates)
        plain["a"].grad, plain["b"].grad = grads.values()
        reference.step()
    assert_close(fz.unshard(params), plain)


@pytest.mark.parametrize("lr_scale", [None, {"*": 0.5}], ids=str)
def test_adafactors_schedule_goes_on_for_a_leaf_without_a_gradient(mesh, lr_scale):
    plain = {"a": torch.ones(4, 2, requires_grad=True), "b": torch.ones(5, requires_grad=True)}
    schedule, params = optim.linear_schedule(0.1, 0.01, 3), sharded(plain, mesh)
    optimizer, reference = optim.adafactor(schedule, lr_scale=lr_scale), torch.optim.Adafactor(plain.values())
    opt_state = optimizer.init(params)
    for count, resting in enumerate(["a", "b", None]):
        grads = {name: None if name == resting else torch.randn(leaf.shape) for name, leaf in plain.items()}
        updates, opt_state = optimizer.update(grads, opt_state, params)
        params = optim.apply_updates(params, updates)
        plain["a"].grad, plain["b"].grad = grads.values()
        reference.param_groups[0]["lr"] = schedule(count) * (0.5 if lr_scale else 1)
        reference.step()
    assert_close(fz.unshard(params), plain)


def test_the_state_is_saved_and_resumes_on_another_mesh(mesh, tmp_path):
    optimizer, plain, batches = optim.adamw(0.1, eps=1e-3), model(), [models.regression() for _ in range(2)]
    params, elsewhere = sharded(plain, mesh), sharded(plain, shared_mesh(replica=2, data=2))
    halfway = loop(optimizer, params, optimizer.init(params), batches[:1])
    fz.save(tmp_path / "state", halfway)
    loaded = fz.load(tmp_path / "state", (elsewhere, optimizer.init(elsewhere)))
    expected = loop(optimizer, *halfway, batches[1:])
    assert_same(loop(optimizer, *loaded, batches[1:]), expected)
    assert_same(loop(optimizer, halfway[0], fz.unshard(halfway[1]), batches[1:]), expected)


@pytest.mark.long
def test_a_mesh_without_a_data_axis():
    plain, optimizer = {"w": torch.randn(4, 6)}, optim.adafactor(0.1)
    params = fz.shard(plain, fz.P(None, "model"), shared_mesh(model=2))
    assert_same(*(optimizer.update(tree, optimizer.init(tree), tree) for tree in (params, plain)))


@pytest.mark.long
def test_an_offloaded_state_stays_offloaded(mesh):
    optimizer, batches = optim.sgd(0.1, 0.9), [models.regression()]
    trainer = fz.zero(loss_fn, optimizer, mesh, offload="cpu")
    state = trainer.init(model())
    ours, theirs = loop(optimizer, *state[:2], batches), steps(trainer, state, batches)[:2]
    assert_same(ours, theirs)
    assert "in host memory" in repr(ours) and repr(ours) == repr(theirs)


def test_dtypes_are_the_parameters(mesh):
    params, optimizer = sharded({"w": torch.ones(4).bfloat16()}, mesh), optim.sgd(0.5, 0.9)
    updates, opt_state = optimizer.update({"w": torch.ones(4)}, optimizer.init(params), params)
    assert opt_state[1].trace["w"].dtype == torch.bfloat16
    for given in (updates, {"w": torch.full((4,), -0.5)}):
        assert_equal(fz.unshard(optim.apply_updates(params, given)), {"w": torch.full((4,), 0.5).bfloat16()})


def test_noise_is_new_in_each_update_even_if_the_state_has_no_count(mesh):
    optimizer, grads = optim.per_leaf(lambda param: (), noisy), sharded([torch.zeros(4)], mesh)
    (first,), (second,) = (fz.unshard(optimizer.update(grads, optimizer.init(grads))[0]) for _ in range(2))
    assert not first.equal(second)


def test_bad_input(mesh):
    optimizer, plain = optim.adamw(), {"w": torch.ones(4), "b": torch.ones(2)}
    params = sharded(plain, mesh)
    state = optimizer.init(params)
    for call, message in [
        (lambda: optimizer.update({"w": params["w"]}, state, params), r"(?s)grads do not match params.*b: missing"),
        (lambda: optimizer.update(params, optim.lion().init(params), params), r"(?s)not belong.*mu.w: missing"),
        (lambda: optimizer.update(params, params, state), "grads do not match params"),
        (lambda: optimizer.update(params, state, plain), "its params are plain.*fz.shard"),
        (lambda: optimizer.update(params, state), r"update\(grads, opt_state, params\)"),
        (lambda: optim.apply_updates(params, plain | {"w": torch.ones(5)}), r"w: float64\[5\], for float64\[4\]"),
        (lambda: optim.adamw(mask="typo").init(params), "patterns that match no leaf"),
        (lambda: fz.grad(None), "fz.grad's loss_fn must be a function"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            call()


def test_a_complex_leafs_gradient_is_not_dropped(mesh):
    params, optimizer = sharded({"w": torch.ones(4), "z": torch.ones(4, dtype=torch.complex128)}, mesh), optim.sgd(1.0)
    state = optimizer.init(params)
    with pytest.raises(fz.UsageError, match=r"Complex.*\n  z\n.*view_as_real"):
        optimizer.update(params, state, params)
    updates, _ = optimizer.update(params | {"z": None}, state, params)
    assert_equal(fz.unshard(updates), {"w": -torch.ones(4), "z": None})


def test_grad_has_aux_and_options(mesh):
    params, batch = models.mlp(), models.regression()
    differentiate = fz.grad(
        lambda p, b, factor: fz.Loss(factor * models.mse(p, b), aux=b["x"]), has_aux=True, microbatches=2, frozen="b0"
    )
    grads, aux = differentiate(sharded(params, mesh), batch, 3.0)
    assert_close(fz.unshard(grads), torch.func.grad(lambda p: 3 * models.mse(p, batch))(params) | {"b0": None})
    assert_equal(aux, batch["x"])

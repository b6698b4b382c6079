"""torch.func over `gathered`, `remat` and stage 3 placeholders, against the same function without them."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import fzero as fz
from tests.support import models
from tests.support.checks import assert_close, assert_gradients_match

pytestmark = pytest.mark.sweep


def closing_over(wrap):
    """The weights reach the wrapped function by closure, and not as arguments."""
    return lambda w, b, h: wrap(lambda h: models.layer(w, b, h))(h)


LAYERS = {
    "bare": models.layer,
    "gathered": fz.gathered(models.layer),
    "remat": fz.remat(models.layer),
    "remat of gathered": fz.remat(fz.gathered(models.layer)),
    "gathered of remat": fz.gathered(fz.remat(models.layer)),
    "nested remat": fz.remat(fz.remat(models.layer)),
    "remat of a closure": closing_over(fz.remat),
}


def ones(params):
    return {name: torch.ones_like(leaf) for name, leaf in params.items()}


def total(tree):
    return sum(leaf.sin().sum() for leaf in fz.tree.flatten(tree).leaves)


def maml(f, p, x):
    inner = grad(f)(p, x)
    return f({name: p[name] - 0.1 * inner[name] for name in p}, x.flip(1))


def autograd_penalty(f, p, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(p, x), x, create_graph=True)[0]


def autograd_maml(f, p, x):
    inner = torch.autograd.grad(f(p, x), list(p.values()), create_graph=True)
    return f({name: p[name] - 0.1 * g for name, g in zip(p, inner, strict=True)}, x)


def dual_numbers(f, p, x):
    with torch.autograd.forward_ad.dual_level():
        duals = {name: torch.autograd.forward_ad.make_dual(leaf, torch.ones(leaf.shape)) for name, leaf in p.items()}
        return torch.autograd.forward_ad.unpack_dual(f(duals, x)).tangent


TRANSFORMS = {
    "grad of inputs": lambda f, p, x: grad(f, 1)(p, x),
    "grad of inputs, by closure": lambda f, p, x: grad(lambda x: f(p, x))(x),
    "maml": maml,
    "vjp": lambda f, p, x: vjp(f, p, x)[1](torch.tensor(2.0)),
    "jvp of inputs": lambda f, p, x: jvp(lambda x: f(p, x), (x,), (x.cos(),)),
    "jvp of params": lambda f, p, x: jvp(lambda p: f(p, x), (p,), (ones(p),)),
    "jvp of jvp": lambda f, p, x: jvp(lambda x: jvp(lambda x: f(p, x), (x,), (x,))[1], (x,), (x.cos(),)),
    "hvp": lambda f, p, x: jvp(lambda p: grad(f)(p, x), (p,), (ones(p),)),
    "grad of jvp": lambda f, p, x: grad(lambda p: jvp(lambda x: f(p, x), (x,), (x,))[1])(p),
    "vmap": lambda f, p, x: vmap(f, (None, 0))(p, x),
    "vmap of grad": lambda f, p, x: vmap(grad(f), (None, 0))(p, x),
    "jacobians": lambda f, p, x: (jacrev(f, 1)(p, x), jacfwd(f, 1)(p, x)),
    "hessian": lambda f, p, x: hessian(f, 1)(p, x[0]),
    "autograd penalty": autograd_penalty,
    "autograd maml": autograd_maml,
    "dual numbers": dual_numbers,
}


def loss_with(transform, layer):
    def f(params, x):
        return models.forward(params, x, layer).square().sum()

    return lambda params, batch: total(TRANSFORMS[transform](f, params, batch["x"])) / len(batch["x"])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_inside_a_stage_3_loss(mesh, transform, layer):
    loss_fn, plain = loss_with(transform, LAYERS[layer]), loss_with(transform, models.layer)
    assert_gradients_match(loss_fn, models.mlp(), models.regression(4), mesh, plain=plain)


@pytest.mark.parametrize("layer", [name for name in LAYERS if name != "bare"])
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if name.split()[0] not in ("autograd", "dual")])
def test_on_plain_tensors_under_a_further_grad(transform, layer):
    params, batch = models.mlp(), models.regression(2)
    actual, expected = (torch.func.grad_and_value(loss_with(transform, f)) for f in (LAYERS[layer], models.layer))
    assert_close(actual(params, batch), expected(params, batch))


@pytest.mark.parametrize("differentiate", [grad, lambda f: lambda x: torch.autograd.grad(f(x.requires_grad_()), x)[0]])
def test_remat_runs_again_with_the_same_random_numbers(differentiate):
    masks = []

    def f(x):
        masks.append(F.dropout(torch.ones(50)))
        return {"kept": (x * masks[-1]).sin(), "count": (masks[-1] > 0).sum(), "name": "dropout"}

    gradient = differentiate(lambda x: fz.remat(f)(x)["kept"].sum())(torch.zeros(50))
    after = torch.rand(1)
    assert len(masks) == 2
    assert_close(gradient, masks[0])
    torch.manual_seed(0)
    assert_close((F.dropout(torch.ones(50)), torch.rand(1)), (masks[0], after))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def hooked(w):
    if not w._backward_hooks:  # the reference shows every piece the same leaf
        w.register_hook(lambda gradient: gradient * 2)
    return fz.gathered(torch.sin)(w)


def under_inference_mode(w):
    with torch.inference_mode():
        constant = F.linear(w.reshape(2, 8), w.reshape(2, 8)).sum()
    return w * constant.item()


USES = {
    "a custom function": Cube.apply,
    "a custom function, gathered": fz.gathered(Cube.apply),
    "views": lambda w: w.T[1:].unsqueeze(0).expand(2, 3, 4) * w.view(-1)[3] + w.chunk(2)[1].sum() + w.diagonal(),
    "a view that is gathered": lambda w: fz.gathered(lambda v: v * v)(w.T[1:3]),
    "a view that gathered returns": lambda w: fz.gathered(lambda w: w.T)(w) @ w,
    "a copying reshape": lambda w: w.T.reshape(-1) * torch.arange(16),
    "indexing": lambda w: w[torch.tensor([0, 0, 3])][:, None] * w[w > 0].sum(),
    "lists": lambda w: torch.cat([w, w.T]) * torch.stack([w, w]).sum(),
    "casts": lambda w: w.to(torch.complex128).abs() + w.double().contiguous(),
    "a view as bits": lambda w: w * (w.detach().view(torch.int64) > 0),
    "host values": lambda w: w * w.tolist()[1][2] * w[0, 0].item() * w.detach().numpy().sum() * float(w.data[1, 1]),
    "text and dlpack": lambda w: w * float(f"{w[0, 0]:.3f}") * np.from_dlpack(w.detach()).sum(),
    "compiled": lambda w: torch.compile(lambda w: (w @ w).tanh(), backend="aot_eager")(w),
    "copies": lambda w: w * copy.deepcopy(w).detach() + torch.zeros_like(w).add_(w) + w.new_ones(4),
    "linear algebra": lambda w: torch.linalg.inv(w + 4 * torch.eye(4)) + torch.einsum("ij,kj->ik", w, w),
    "convolution": lambda w: F.conv1d(torch.ones(1, 2, 5), w.view(4, 2, 2), w[0]),
    "a hook": hooked,
    "inference mode": under_inference_mode,
    "autocast": lambda w: torch.autocast("cpu")(lambda: w @ w)(),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("use", USES)
def test_a_placeholder_acts_as_its_tensor(mesh, use):
    def loss_fn(params, batch):
        return USES[use](params["w"]).sin().sum() * batch["x"].mean()

    assert_gradients_match(loss_fn, {"w": torch.randn(4, 4)}, models.regression(), mesh)


def test_inside_gathered_weights_have_memory_and_outside_the_error_says_so(mesh):
    params = fz.shard({"w": torch.ones(3)}, fz.P("data"), mesh)
    assert fz.evaluate(fz.gathered(lambda p, x: p["w"].data_ptr() > 0))(params, torch.ones(3)) == 1
    with pytest.raises(fz.UsageError, match=r"w is sharded here.*fz.gathered"):
        fz.evaluate(lambda p, x: p["w"].data_ptr())(params, torch.ones(3))


def test_a_placeholder_kept_from_an_earlier_step_raises(mesh):
    def fn(params, x):
        return (vars(models).setdefault("kept", params["w"]) * x).sum()

    params = fz.shard({"w": torch.ones(3)}, fz.P("data"), mesh)
    assert fz.evaluate(fn)(params, torch.ones(3)) == 3
    with pytest.raises(fz.UsageError, match="w was kept from an earlier step"):
        fz.evaluate(fn)(params, torch.ones(3))


def test_a_buffer_that_remat_is_given_twice_is_one_in_the_second_run_too():
    def f(x, written, read):
        written.add_(1)
        return (x * read.clone()).sin().sum()

    x, buffer = torch.tensor([0.3]).requires_grad_(), torch.nn.Buffer(torch.ones(1))
    fz.remat(f)(x, buffer, buffer).backward()
    assert_close((x.grad, buffer.data), (2 * torch.cos(2 * x.detach()), torch.tensor([2.0])))

"""`fz.linear_cross_entropy` is the plain loss, under every transform and in every step, with a chunk of its logits."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.chunks import Footprint, chunks_of
from tests.support.compiler import fresh_compiler
from tests.support.meshes import shared_mesh

CLASSES, WIDTH = 11, 3


def plain(hidden, weight, labels, *, bias=None, ignore_index=-100):
    logits = F.linear(hidden, weight, bias).reshape(-1, len(weight))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels.reshape(-1).long(), ignore_index=ignore_index)


@pytest.fixture(autouse=True)
def _three_rows_a_chunk():
    with chunks_of(3 * CLASSES):
        yield


@pytest.fixture
def mesh(mesh):
    with chunks_of(3 * CLASSES, mesh):
        yield mesh


def operands(rows=(2, 5), classes=CLASSES):
    labels = torch.randint(classes, rows)
    labels[..., 1::3] = -100
    return {"h": torch.randn(*rows, WIDTH), "w": torch.randn(classes, WIDTH), "b": torch.randn(classes)}, labels


def each(fn, p):
    return {name: fn(x) for name, x in p.items()}


def leaves(p):
    return each(lambda x: x.clone().requires_grad_(), p)


def backward(f, p, y, **options):
    p = leaves(p)
    return dict(zip(p, torch.autograd.grad(3 * f(p, y), list(p.values()), **options), strict=True))


def backward_twice(f, p, y):
    p = leaves(p)
    grads = torch.autograd.grad(f(p, y).square(), list(p.values()), create_graph=True)
    return torch.autograd.grad(sum(x.sin().sum() for x in grads), list(p.values()))


def retained(f, p, y):
    p = leaves(p)
    loss = f(p, y)
    return [torch.autograd.grad(k * loss, p["w"], retain_graph=True) for k in (2, 3)]


def dual_numbers(f, p, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(each(lambda x: forward_ad.make_dual(x, x.cos()), p), y)).tangent


def saved_on_cpu(f, p, y):
    with torch.autograd.graph.save_on_cpu():
        return backward(f, p, y)


def slope(f):
    return lambda p, y: jvp(lambda p: f(p, y), (p,), (each(torch.cos, p),))[1]


def norm_of(f):
    return lambda p, y: sum(x.square().sum() for x in f(p, y).values())


def by_row(f):
    return vmap(f, ({"h": 0, "w": None, "b": None}, 0))


def ensemble(f, p, y):
    return vmap(grad(f), ({"h": None, "w": 2, "b": None}, None))(p | {"w": torch.stack([p["w"], -p["w"]], 2)}, y)


TRANSFORMS = {
    "value": lambda f, p, y: f(p, y),
    "backward": backward,
    "backward twice": backward_twice,
    "retained": retained,
    "dual numbers": dual_numbers,
    "checkpoint": lambda f, p, y: backward(functools.partial(checkpoint, f, use_reentrant=False), p, y),
    "save_on_cpu": saved_on_cpu,
    "grad": lambda f, p, y: grad(f)(p, y),
    "grad of remat": lambda f, p, y: grad(fz.remat(f))(p, y),
    "frozen head": lambda f, p, y: grad(lambda h: f(p | {"h": h}, y))(p["h"]),
    "jvp": lambda f, p, y: slope(f)(p, y),
    "jvp of jvp": lambda f, p, y: slope(slope(f))(p, y),
    "jvp of grad": lambda f, p, y: slope(grad(f))(p, y),
    "grad of jvp": lambda f, p, y: grad(slope(f))(p, y),
    "grad of grad": lambda f, p, y: grad(norm_of(grad(f)))(p, y),
    "third order": lambda f, p, y: slope(grad(norm_of(grad(f))))(p, y),
    "vmap": lambda f, p, y: by_row(f)(p, y),
    "vmap of grad": lambda f, p, y: by_row(grad(f))(p, y),
    "vmap of hvp": lambda f, p, y: by_row(slope(grad(f)))(p, y),
    "grad of vmap": lambda f, p, y: grad(lambda p: by_row(f)(p, y).square().sum())(p),
    "backward of vmap": lambda f, p, y: backward(lambda p, y: by_row(f)(p, y).sum(), p, y),
    "vmap of vmap": lambda f, p, y: by_row(by_row(grad(f)))(p | {"h": p["h"][:, :4]}, y[:, :4].abs() % CLASSES),
    "vmap of labels": lambda f, p, y: vmap(grad(f), (None, 0))(p, torch.stack([y, y.flip(1)])),
    "vmap of weights": ensemble,
    "hessian": lambda f, p, y: jacfwd(jacrev(lambda k: f(p | {"w": p["w"] * k}, y)))(torch.ones(WIDTH)),
}


def of_tree(loss):
    return lambda p, y: loss(p["h"], p["w"], y, bias=p["b"])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_is_the_plain_loss_under_each_transform(name):
    p, y = operands()
    assert_close(TRANSFORMS[name](of_tree(fz.linear_cross_entropy), p, y), TRANSFORMS[name](of_tree(plain), p, y))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_no_transform_holds_more_than_a_chunk(name):
    classes, chunk = 500, 32

    def footprint_of(length):
        p, y = operands((2, length), classes)
        with chunks_of(chunk * classes), Footprint() as footprint:
            TRANSFORMS[name](of_tree(fz.linear_cross_entropy), p, y)
        return footprint

    short, long = footprint_of(2 * chunk), footprint_of(4 * chunk)
    assert long.largest <= chunk * classes
    assert long.peak - short.peak < chunk * classes  # with four more chunks of rows


@pytest.mark.parametrize("name", ["backward", "grad"])
def test_a_gradient_takes_the_plain_losss_three_products(name):
    with Footprint() as footprint:
        TRANSFORMS[name](of_tree(fz.linear_cross_entropy), *operands((6,)))
    assert footprint.products == 3 * 2


def test_many_losses_keep_few_gradients_and_give_the_same_bits():
    p, y = operands((8,), classes=2000)
    p = leaves(p)
    with Footprint() as footprint:
        losses = [of_tree(fz.linear_cross_entropy)(p, y) for _ in range(20)]
    assert footprint.peak < 8 * p["w"].numel()
    assert_equal(*(torch.autograd.grad(0.3 * losses[i], list(p.values())) for i in (0, -1)))


@pytest.mark.parametrize("rows", [(), (0,), (1,), (3,), (2, 0), (2, 2, 2)])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_any_shape_of_rows(rows, ignore_index):
    h, w = torch.randn(*rows, WIDTH, requires_grad=True), torch.randn(WIDTH, CLASSES).T.requires_grad_()
    y = torch.randint(3, rows, dtype=torch.uint8 if ignore_index == 0 else torch.int32)
    losses = [loss(h, w, y, ignore_index=ignore_index) for loss in (fz.linear_cross_entropy, plain)]
    assert_close(*((loss, torch.autograd.grad(loss, (h, w))) for loss in losses), equal_nan=True)


def test_with_no_labels_it_is_nan_with_a_gradient_of_zero_as_in_torch():
    p, y = operands()
    f, y = of_tree(fz.linear_cross_entropy), torch.full_like(y, -100)
    assert f(p, y).isnan()
    assert_equal(backward(f, p, y), each(torch.zeros_like, p))


@pytest.mark.float32
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_it_is_as_exact_as_the_plain_loss(dtype, autocast):
    p, y = operands((240,))
    p = each(lambda x: x.to(dtype).float() if autocast else x.to(dtype), p)
    exact = backward(of_tree(plain), each(torch.Tensor.double, p), y)

    def error(loss):
        def scaled(p, y):
            with torch.autocast("cpu", dtype, enabled=autocast):
                value = of_tree(loss)(p, y)
            assert value.dtype == torch.float32
            return 1024 * value

        return sum(
            (x.double() / 1024 - exact[name]).norm() / exact[name].norm() for name, x in backward(scaled, p, y).items()
        )

    with chunks_of(12 * CLASSES):
        assert error(fz.linear_cross_entropy) < 1.5 * error(plain)


def test_in_float16_the_loss_scale_saves_small_gradients_and_avoids_overflow():
    h, w, y = torch.full((3, WIDTH), 4e4).half(), torch.zeros(CLASSES, WIDTH).half(), torch.zeros(3, dtype=torch.long)
    grads = [grad(lambda w, loss=loss: loss(h, w, y) / 8)(w) for loss in (fz.linear_cross_entropy, plain)]
    assert grads[0].isfinite().all()
    assert_close(*grads, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([0, CLASSES])}, "label 11 is out of range. Each must be from 0 to 10"),
        ({"labels": torch.tensor([-100, -1])}, "label -1 is out of range"),
        ({"labels": torch.zeros(2)}, "must be integers"),
        ({"labels": [0, 1]}, "labels must be a tensor"),
        ({"labels": torch.tensor([0])}, r"got hidden \[2, 3\], weight \[11, 3\], labels \[1\]"),
        ({"weight": torch.zeros(WIDTH, CLASSES)}, r"weight \[classes, width\]"),
        ({"weight": torch.zeros(CLASSES, WIDTH, dtype=torch.uint8)}, "weight must be floating-point"),
        ({"bias": torch.zeros(1)}, r"bias \[1\]"),
        ({"ignore_index": None}, "ignore_index must be an integer"),
    ],
)
def test_bad_input(change, message):
    given = {"hidden": torch.zeros(2, WIDTH), "weight": torch.zeros(CLASSES, WIDTH), "labels": torch.tensor([0, 1])}
    with pytest.raises(fz.UsageError, match=message):
        fz.linear_cross_entropy(**given | change)


def test_a_bad_label_is_found_under_vmap():
    p, y = operands()
    y[1, 0] = 50
    with pytest.raises(fz.UsageError, match="label 50"):
        by_row(of_tree(fz.linear_cross_entropy))(p, y)


def model():
    return {"table": torch.randn(CLASSES, WIDTH), "head": torch.randn(CLASSES, WIDTH), "bias": torch.randn(CLASSES)}


def padded(lengths=(0, 0, 1, 4, 5, 2, 3)):
    ids, labels = torch.randint(CLASSES, (2, len(lengths), 5))
    return {"x": ids, "y": labels.where(torch.arange(5) < torch.tensor(lengths)[:, None], -100)}


def untied(loss, p, b):
    return loss(p["table"][b["x"]].tanh(), p["head"], b["y"], bias=p["bias"])


def tied(loss, p, b):
    return loss(p["table"][b["x"]].tanh() + p["head"][0], p["table"], b["y"], bias=p["bias"])


LOSSES = {
    "untied": untied,
    "tied": tied,
    "in a unit": lambda loss, p, b: fz.gathered(functools.partial(untied, loss))(p, b),
    "recomputed": lambda loss, p, b: fz.remat(functools.partial(untied, loss))(p, b),
    "a term": lambda loss, p, b: untied(loss, p, b) / 4 + 0.1 * p["head"].square().sum(),
    "two heads": lambda loss, p, b: untied(loss, p, b) + 0.3 * tied(loss, p, b),
    "beside a plain one": lambda loss, p, b: untied(loss, p, b) + tied(plain, p, b),
}


def both(name):
    return functools.partial(LOSSES[name], fz.linear_cross_entropy), functools.partial(LOSSES[name], plain)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", LOSSES)
def test_a_step_weighs_it_by_its_labels(mesh, stage, name):
    (ours, theirs), params = both(name), model()
    trainer = fz.zero(ours, fz.optim.sgd(), mesh, stage=stage, microbatches=2)
    state = trainer.init(params)
    for batch in (padded(), padded((5, 1, 2, 0, 4, 3))):
        _, metrics, grads = trainer.gradients(state, batch)
        expected = theirs(params, batch)
        assert_close((metrics.loss, fz.unshard(grads)), (expected.item(), grad(theirs)(params, batch)))
    assert_close(fz.evaluate(ours, microbatches=2)(state.params, batch), expected)


@pytest.mark.long
def test_a_term_with_another_count_is_refused_as_beside_a_plain_loss(mesh):
    def loss_fn(p, b):
        return untied(fz.linear_cross_entropy, p, b) + p["table"][b["x"]].square().mean()

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh)
    with pytest.raises(fz.UsageError, match="different counts"):
        trainer.step(trainer.init(model()), padded((1, 2, 1, 4, 5, 2, 3)))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["tied", "untied", "in a unit"])
def test_fzeros_transforms(mesh, name):
    (ours, theirs), params, batch = both(name), model(), padded()
    sharded, vector = fz.shard(params, fz.P("data"), mesh), each(torch.cos, params)
    assert_close(fz.unshard(fz.hvp(ours)(sharded, vector, batch)), slope(grad(theirs))(params, batch))
    assert_close(fz.jvp(ours)(sharded, vector, batch), (theirs(params, batch), slope(theirs)(params, batch)))
    expected = vmap(grad(theirs), (None, 0))(params, batch)
    assert_close(fz.unshard(fz.per_example_grads(ours)(sharded, batch)), expected)


@pytest.mark.parametrize("frozen", [None, "head"])
def test_stage_3_gathers_the_head_once(mesh, frozen):
    params, batch = model(), padded([5] * 9)
    del params["table"]

    def loss_fn(p, b):
        return fz.linear_cross_entropy(F.one_hot(b["x"] % WIDTH, WIDTH).double(), p["head"], b["y"], bias=p["bias"])

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=3, specs=fz.P("data"), frozen=frozen)
    state = trainer.init(params)
    with fz.trace(mesh) as trace:
        grads = trainer.gradients(state, batch)[2]
    assert [x.leaves for x in trace.events if (x.kind, x.rank) == ("all_gather", 0)] == [("bias", "head")]
    assert_close(fz.unshard(grads), grad(loss_fn)(params, batch) | ({frozen: None} if frozen else {}))


@pytest.mark.long
@pytest.mark.float32
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
@pytest.mark.parametrize("name", ["tied", "in a unit"])
def test_mixed_precision(mesh, stage, name, precision):
    def gradients(loss):
        def loss_fn(p, b):
            with torch.autocast("cpu") if precision == "autocast" else contextlib.nullcontext():
                return loss(p, b)

        options = {} if precision == "autocast" else {"precision": fz.Precision(precision, loss_scale=256)}
        trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage, **options)
        return fz.unshard(trainer.gradients(trainer.init(params), batch)[2])

    params, batch = model(), padded()
    assert_close(*map(gradients, both(name)), rtol=0, atol=1e-3 if precision == "fp16" else 8e-3)


@pytest.mark.long
@pytest.mark.float32
def test_a_step_in_float16_scales_the_gradient_that_forward_computes(mesh):
    def loss_fn(w, b):
        with Footprint() as footprint:
            loss = fz.linear_cross_entropy(b["x"], w, b["y"])
        return fz.Loss(loss, aux=fz.Max(footprint.products))

    # Without the scale, each row's gradient would round to zero.
    w, batch = torch.zeros(CLASSES, WIDTH), {"x": torch.full((9, WIDTH), 2.0**-24), "y": torch.zeros(9).long()}
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=0, precision=fz.Precision("fp16", loss_scale=2**15))
    _, metrics, grads = trainer.gradients(trainer.init(w), batch)
    assert_close(fz.unshard(grads), grad(plain, 1)(batch["x"], w, batch["y"]), rtol=1e-2, atol=0)
    assert metrics.aux == 2  # the logits, and the weight's gradient


@pytest.mark.long
def test_compiled(mesh, stage):
    (ours, theirs), params, batch = both("in a unit"), model(), padded()
    with fresh_compiler(mesh) as graphs:
        trainer = fz.zero(ours, fz.optim.sgd(), mesh, stage=stage, compile=True)
        assert_close(fz.unshard(trainer.gradients(trainer.init(params), batch)[2]), grad(theirs)(params, batch))
        assert graphs()


@pytest.mark.long
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_bad_label_costs_no_state(as_on_a_gpu):
    (ours, theirs), params, batch = both("untied"), model(), padded()
    trainer = fz.zero(ours, fz.optim.sgd(), shared_mesh(as_on_a_gpu, data=2), donate=True)
    state = trainer.init(params)
    bad = batch | {"y": batch["y"].index_fill(0, torch.tensor(6), CLASSES)}
    for call in (
        lambda: trainer.step(state, bad),
        lambda: fz.evaluate(ours)(state.params, bad),
        lambda: fz.jvp(ours)(state.params, params, bad),
    ):
        with pytest.raises(fz.Error, match=r"out of range\. Each must be from 0 to 10"):
            call()
    assert_close(trainer.step(state, batch)[1].loss, theirs(params, batch).item())

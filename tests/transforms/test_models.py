"""The transforms on real modules, with collectives, and with bad input."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import func, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import shared_mesh

TOKENS = torch.randint(8, (5, 4), generator=torch.Generator().manual_seed(0))


def llama(checkpointed):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8, tie_word_embeddings=True, initializer_range=0.3, **sizes))
    if checkpointed:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model, lambda forward, x: next_token_loss(forward(input_ids=x, use_cache=False).logits, x)


def convolutional():
    model = nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.SiLU(), nn.GroupNorm(1, 3), nn.Flatten(), nn.Linear(9, 4)
    )
    return model, lambda forward, x: F.mse_loss(forward(torch.stack([x.sin(), x.cos()], 1)), x.double())


MODULES = {
    "gpt": lambda: (GPT(8, 4, 8, 2, heads=2), lambda forward, x: next_token_loss(forward(x), x)),
    "llama": lambda: llama(False),
    "checkpointed llama": lambda: llama(True),
    "convolutional": convolutional,
    "sparse": lambda: (nn.Embedding(8, 3, sparse=True), lambda forward, x: forward(x).sin().mean()),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", MODULES)
def test_each_transform_of_a_module(kind):
    (module, loss_of), mesh = MODULES[kind](), shared_mesh(data=2)
    params, apply = fz.functional(module, mesh)
    module.sparse = False  # torch cannot differentiate a sparse gradient
    leaves, vector = dict(module.named_parameters()), fz.randn_like(params, 0)
    along = [fz.unshard(vector)[name] for name in leaves]

    def loss_fn(params, x):
        return loss_of(lambda *args, **kwargs: apply(params, *args, **kwargs), x)

    def gradients(x, ranks, **options):
        loss = sum(loss_of(module, piece) * len(piece) for piece in x.tensor_split(ranks)) / len(x)
        return loss, torch.autograd.grad(loss, list(leaves.values()), **options)

    def assert_near(tree, expected):  # Llama's norms work in float32
        actual = [fz.unshard(tree)[name] for name in leaves]
        torch.testing.assert_close(
            actual, [x.to_dense() for x in expected], rtol=0, atol=1e-4 if "llama" in kind else 1e-10
        )

    with sdpa_kernel(SDPBackend.MATH):
        loss, grads = gradients(TOKENS, 2, create_graph=True)
        slope = sum((g * v).sum() for g, v in zip(grads, along, strict=True))
        curvature = torch.autograd.grad(slope, list(leaves.values()))
    assert_near(fz.value_and_grad(loss_fn)(params, TOKENS)[1], grads)
    assert fz.jvp(loss_fn)(params, vector, TOKENS) == pytest.approx((loss.item(), slope.item()), abs=1e-5)
    assert_near(fz.hvp(loss_fn)(params, vector, TOKENS), curvature)
    rows = [gradients(row[None], 1)[1] for row in TOKENS]
    assert_near(fz.per_example_grads(loss_fn)(params, TOKENS), map(torch.stack, zip(*rows, strict=True)))


def test_rows_run_together_unless_vmap_cannot(mesh, capsys):
    params, batch = fz.shard(models.mlp(), fz.P("data"), mesh), models.regression(12)

    def runs(layer):
        def loss_fn(params, batch):
            loss = models.forward(params, batch["x"], layer).mean()
            print("ran")
            return fz.Loss(loss, (batch["y"] > -9).sum(), aux="dropped")

        return fz.unshard(fz.per_example_grads(loss_fn)(params, batch)), capsys.readouterr().out.count("ran")

    layers = [
        models.layer,
        fz.remat(fz.gathered(models.layer)),
        lambda w, b, h: h.sum().item() and models.layer(w, b, h),
    ]
    results, counts = zip(*map(runs, layers), strict=True)
    assert counts == (1, 1, 4)
    assert_close(results[1:], results[:2])


def test_each_example_has_its_own_dropout_and_the_seed_repeats_it(mesh):
    def masks(seed):
        grads = fz.per_example_grads(lambda w, x: F.dropout(w * x).sum(), seed=seed)
        return fz.unshard(grads(fz.shard(torch.ones(64), fz.P("data"), mesh), torch.ones(6, 64)))

    assert len(masks(0).unique(dim=0)) == 6 and not torch.equal(masks(0), masks(1))
    assert_equal(masks(0), masks(0))


def test_one_seed_gives_the_derivatives_one_dropout(mesh):
    def loss_fn(w, x):
        return F.dropout(w * x).square().sum(1).mean() / 2

    w, x = fz.shard(torch.randn(9), fz.P("data"), mesh), torch.randn(5, 9)
    loss, grads = fz.value_and_grad(loss_fn, seed=3)(w, x)
    assert_close(fz.jvp(loss_fn, seed=3)(w, w, x), (loss, 2 * loss))
    assert_close(fz.unshard(fz.hvp(loss_fn, seed=3)(w, w, x)), fz.unshard(grads))


def test_strings_consts_and_aux(mesh):
    def loss_fn(w, batch, teacher, power):
        value = sum(len(word) for word in batch["word"]) / len(batch["word"]) * (w - teacher).pow(power).sum()
        return fz.Loss(value, aux={"word": batch["word"], "one": 1})

    w, teacher = fz.shard([torch.full((2,), 3.0), torch.ones(2)], fz.P("data"), mesh)
    given = {"word": ["a", "bb", "ccc", "dddddd"]}, teacher, 2
    (loss, aux), grads = fz.value_and_grad(loss_fn, has_aux=True)(w, *given)
    assert (loss, aux, fz.unshard(grads).tolist()) == (24, {"word": given[0]["word"], "one": 1}, [12, 12])
    assert fz.jvp(loss_fn)(w, teacher, *given) == (24, 24)
    assert fz.unshard(fz.hvp(loss_fn)(w, teacher, *given)).tolist() == [6, 6]
    assert fz.unshard(fz.per_example_grads(loss_fn)(w, *given))[:, 0].tolist() == [4, 8, 12, 24]


@pytest.mark.parametrize("wrap", [lambda f: f, fz.remat], ids=["plain", "remat"])
def test_collectives_over_the_batch(mesh, wrap):
    def loss_fn(w, x):
        centred = wrap(lambda h: h - fz.pmean(h.mean(0), "data").sin())((x @ w).tanh())
        return (centred @ fz.all_gather(centred, "data").T).sin().mean()

    def plain(w):
        pieces = [(piece @ w).tanh() for piece in x.tensor_split(3)]
        centred = torch.cat(pieces) - (sum(h.mean(0) for h in pieces) / 3).sin()
        return (centred @ centred.T).sin().mean()

    w, v, x = torch.randn(4, 2), torch.randn(4, 2), torch.randn(7, 4)
    sharded = fz.shard(w, fz.P("data"), mesh)
    assert_close(fz.jvp(loss_fn)(sharded, v, x), func.jvp(plain, (w,), (v,)))
    assert_close(fz.unshard(fz.hvp(loss_fn)(sharded, v, x)), func.jvp(func.grad(plain), (w,), (v,))[1])
    with pytest.raises(fz.UsageError, match="mixes examples"):
        fz.per_example_grads(loss_fn)(sharded, x[:6])


@pytest.mark.long
def test_tensor_parallelism():
    def loss_with(enter, leave):
        return lambda p, x: leave((enter(x @ p["shared"]) @ p["up"]).tanh() @ p["down"]).sin().mean()

    loss_fn = loss_with(lambda h: fz.pvary(h, "model"), lambda h: fz.psum(h, "model"))
    plain, x = loss_with(lambda h: h, lambda h: h), torch.randn(6, 3)
    params = {"shared": torch.randn(3, 3), "up": torch.randn(3, 4), "down": torch.randn(4, 3)}
    specs = {"shared": fz.P("data"), "up": fz.P("data", "model"), "down": fz.P("model", "data")}
    sharded, v = fz.shard(params, specs, shared_mesh(data=2, model=2)), fz.randn_like(params, 0)
    assert_close(fz.jvp(loss_fn)(sharded, v, x), func.jvp(lambda p: plain(p, x), (params,), (v,)))
    expected = func.jvp(lambda p: func.grad(plain)(p, x), (params,), (v,))[1]
    assert_close(fz.unshard(fz.hvp(loss_fn)(sharded, v, x)), expected)
    expected = func.vmap(func.grad(plain), (None, 0))(params, x[:, None])
    assert_close(fz.unshard(fz.per_example_grads(loss_fn)(sharded, x)), expected)


class HalfSquare(torch.autograd.Function):
    """Its gradient is its input times the cotangent, and it has no forward mode."""

    @staticmethod
    def forward(w):
        return w.square().sum() / 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.saved_tensors[0] * cotangent


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (HalfSquare.apply, lambda w, v: v),
        (lambda w: w.sum(), lambda w, v: 0 * v),
        (lambda w: torch.tensor(1.0), lambda w, v: 0 * v),
        (lambda w: (w * w.detach()).sum() + (w.T[1:] ** 3).sum(), lambda w, v: F.pad(6 * (w * v)[:, 1:], (1, 0))),
    ],
    ids=["a custom function", "linear", "constant", "detached and sliced"],
)
def test_hvp_of_odd_losses(mesh, loss, expected):
    w, v = torch.randn(4, 3), torch.randn(4, 3)
    product = fz.hvp(lambda w, x: loss(w))(fz.shard(w, fz.P("data"), mesh), v, torch.ones(3))
    assert_close(fz.unshard(product), expected(w, v))


def test_what_torch_cannot_differentiate_raises(mesh):
    w, x = fz.shard(torch.ones(3), fz.P("data"), mesh), torch.ones(3)
    with pytest.raises(fz.RankError, match=r"(?s)jvp.*fz.vdot"):
        fz.jvp(lambda w, x: HalfSquare.apply(w))(w, w, x)
    with pytest.raises(fz.RankError, match="use_reentrant"):
        fz.hvp(lambda w, x: torch.utils.checkpoint.checkpoint(torch.sin, w, use_reentrant=True).sum())(w, w, x)

    class Once(HalfSquare):
        backward = staticmethod(torch.autograd.function.once_differentiable(HalfSquare.backward))

    for after in (lambda loss: loss, torch.sin):
        with pytest.raises(fz.Error, match="once_differentiable"):
            fz.hvp(lambda w, x, after=after: after(Once.apply(w)))(w, w, x)

    class Kernel(HalfSquare):
        backward = staticmethod(torch.no_grad(HalfSquare.backward))

    with pytest.raises(fz.UsageError, match="KernelBackward works outside autograd"):
        fz.hvp(lambda w, x: Kernel.apply(w))(w, w, x)


@pytest.mark.long
def test_fp16_finds_its_loss_scale_and_a_true_overflow_stays_one(mesh):
    w, x = fz.shard(torch.ones(3).float(), fz.P("data"), mesh), torch.full((6, 3), 100.0).half()
    for scale, expected in ((1, 100.0), (10000, math.inf)):

        def loss_fn(w, x, scale=scale):
            return (w * x).float().sum(1).mean() * scale

        assert fz.unshard(fz.value_and_grad(loss_fn, precision="fp16")(w, x)[1]).tolist() == [expected] * 3
        assert fz.unshard(fz.per_example_grads(loss_fn, precision="fp16")(w, x)).tolist() == [[expected] * 3] * 6


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_fp16_takes_a_vector_of_any_size(mesh, size):
    def loss_fn(w, x):
        return w.square().float().sum()

    w, vector = fz.shard(torch.ones(3).float(), fz.P("data"), mesh), torch.full((3,), size).float()
    assert fz.jvp(loss_fn, precision="fp16")(w, vector, None)[1].item() == pytest.approx(6 * size, rel=1e-3)
    product = fz.unshard(fz.hvp(loss_fn, precision="fp16")(w, vector, None))
    assert product.tolist() == pytest.approx([2 * size] * 3, rel=1e-3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "extra",
    [
        lambda p, y: sum(leaf.square().sum() for leaf in p.values() if leaf.requires_grad),
        lambda p, y: torch.autograd.grad(F.dropout(y).sum(), p["w0"], create_graph=True)[0].square().sum(),
    ],
    ids=["weight decay", "autograd.grad"],
)
def test_jvp_sees_the_loss_that_a_step_sees(mesh, extra):
    def loss_fn(params, batch):
        return (y := models.forward(params, batch["x"])).mean() + extra(params, y)

    params, batch = fz.shard(models.mlp(), fz.P("data"), mesh), models.regression()
    (loss, grads), vector = fz.value_and_grad(loss_fn, frozen="b0")(params, batch), fz.randn_like(params, 0)
    assert_close(fz.jvp(loss_fn, frozen="b0")(params, vector, batch), (loss, fz.vdot(grads, vector)))


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, torch.float32), (torch.int64, torch.float64)])
@pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")
def test_the_dtype_of_a_scalar(mesh, dtype, expected):
    def loss_fn(w, x):
        return w.double().sum() / 10

    w = fz.shard(torch.ones(3, dtype=dtype), fz.P("data"), mesh)
    losses = fz.value_and_grad(loss_fn)(w, None)[0], fz.jvp(loss_fn)(w, w, None)[0]
    assert_close(losses, (torch.tensor(0.3, dtype=expected),) * 2)


def test_a_tied_leaf_has_one_tangent(mesh):
    slope, params = fz.jvp(lambda p, x: (p[0] + 2 * p[1]).sum()), fz.shard([torch.ones(3)] * 2, fz.P("data"), mesh)
    assert [slope(params, [torch.ones(3), second], None)[1] for second in (None, torch.ones(3))] == [9, 9]
    with pytest.raises(fz.UsageError, match="0 and 1: one parameter, with two values"):
        slope(params, [torch.ones(3), torch.zeros(3)], None)


def test_a_silent_gradient_warns(mesh):
    w = fz.shard(torch.ones(3), fz.P("data"), mesh)
    with pytest.warns(fz.TrainingWarning, match="detached") as caught:
        fz.value_and_grad(lambda w, x: w.detach().sum())(w, torch.ones(3))
    assert caught[0].filename == __file__


def test_bad_input(mesh):
    params, batch = fz.shard(plain := models.mlp(), fz.P("data"), mesh), models.regression()
    for call, message in [
        (lambda: fz.hvp(3), "must be a function"),
        (lambda: fz.jvp(models.mse, microbatches=0), "microbatches must be"),
        (lambda: fz.value_and_grad(models.mse, has_aux=1), "has_aux must be"),
        (lambda: fz.value_and_grad(models.mse)(plain, batch), "no sharded leaf"),
        (lambda: fz.value_and_grad(models.mse, frozen="v*")(params, batch), "match no leaf"),
        (lambda: fz.hvp(models.mse)(params, batch, params), r"(?s)vector and params do not match.*x: unexpected"),
        (lambda: fz.jvp(models.mse)(params, plain | {"b0": torch.ones(2)}, batch), r"b0: float64\[2\], for float64\[4"),
        (lambda: fz.per_example_grads(models.mse)(params, None), "found no rows"),
        (lambda: fz.per_example_grads(lambda p, b: b["x"])(params, batch), "floating-point scalar"),
        (lambda: fz.per_example_grads(lambda p, b: fz.Loss(models.mse(p, b), -1))(params, batch), "weight must be"),
        (lambda: fz.jvp(lambda p, b: p["w0"].mul_(2).sum())(params, params, batch), "in place"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            call()
    with pytest.raises(fz.RankError, match="KeyError") as caught:
        fz.per_example_grads(lambda p, b: b["z"])(params, batch)
    assert "vmap" not in str(caught.value)
    expected = reference.mean_loss_and_gradients(models.mse, plain, batch, 3)[1]
    assert_close(fz.unshard(fz.value_and_grad(models.mse)(params, batch)[1]), expected)

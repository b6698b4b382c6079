"""Under mixed precision, a module runs wherever it would under autocast, and rounds no more than it must."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.training.params.autocast import RULES
from tests.support.checks import assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.meshes import shared_mesh


@pytest.fixture(autouse=True)
def _float32(_seeded_float64):
    torch.set_default_dtype(torch.float32)


def squares(model, x):
    return model(x).float().square().mean()


def assert_near_float32(build, mesh, loss=squares, precision="bf16", **options):
    """The gradients, against those of the module itself in float32, one microbatch at a time."""
    models, x = [], torch.randn(4 * mesh.size, 5, 4)
    for _ in range(1 + mesh.size):
        torch.manual_seed(1)
        models.append(build())
    params, apply = fz.functional(models.pop())
    for model, rows in zip(models, x.chunk(mesh.size), strict=True):
        loss(model, rows).backward()
    trainer = fz.zero(lambda p, x: loss(apply.bind(p), x), fz.optim.sgd(), mesh, precision=precision, **options)
    grads = fz.unshard(trainer.gradients(trainer.init(params), x)[2])
    names = [name for name, weight in models[0].named_parameters() if weight.grad is not None]
    expected = {name: sum(model.get_parameter(name).grad for model in models) / mesh.size for name in names}
    largest = max(grad.abs().max() for grad in expected.values())
    torch.testing.assert_close({name: grads[name] for name in names}, expected, rtol=0, atol=0.04 * largest)


def evaluated(model, call, x, mesh, precision="bf16"):
    params, apply = fz.functional(model, mesh)
    return fz.evaluate(lambda p, x: call(apply.bind(p), x), precision=precision)(params, x)


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        lengths = torch.arange(len(x)) % 5 + 1
        return pad_packed_sequence(self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0])[0]


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, attn_mask=torch.linspace(-2, 0, 25).view(5, 5))[0]


class Bare(nn.Module):
    """Uses its weights with no layer, and multiplies two activations of different dtypes."""

    def __init__(self, wrap=lambda f, x: f(x)):
        super().__init__()
        self.wrap, self.a, self.b = wrap, nn.Parameter(torch.randn(4, 4) / 2), nn.Parameter(torch.randn(4, 4) / 2)

        self.gain = nn.Parameter(torch.ones(()))

    def inner(self, x):
        h = torch.einsum("btd,de->bte", x, self.a)
        return F.scaled_dot_product_attention(x, x, h) @ self.b.T + (x @ h.mT).mean()

    def forward(self, x):
        return self.wrap(self.inner, x * self.gain)


def checkpointed(reentrant):
    return lambda: Bare(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))


MODULES = {
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Conv1d(5, 3, 2)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv1d(5, 3, 2)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
    "orthogonal": lambda: nn.Sequential(parametrizations.orthogonal(nn.Linear(4, 3)), nn.Tanh()),
    "packed LSTM": lambda: Packed(nn.LSTM),
    "packed GRU": lambda: Packed(nn.GRU),
    "cell": lambda: nn.Sequential(nn.Flatten(), nn.GRUCell(20, 3)),
    "BatchNorm without statistics": lambda: nn.BatchNorm1d(5, track_running_stats=False),
    "InstanceNorm": lambda: nn.InstanceNorm1d(5, affine=True),
    "GroupNorm": lambda: nn.GroupNorm(1, 5),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "attention": lambda: Attention(4, 2, batch_first=True),
    "bare": Bare,
    "reentrant": checkpointed(True),
    "non-reentrant": checkpointed(False),
    "remat": lambda: Bare(lambda f, x: fz.remat(f)(x)),
}


@pytest.mark.sweep(8)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.long), 3])
def test_modules_take_a_float32_batch(mesh, stage, name):
    assert_near_float32(MODULES[name], mesh, stage=stage)


def penalised(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(squares(model, x), x, create_graph=True)[0].square().mean() * len(x) ** 2


def transformed(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: squares(fz.remat(model), row)))(x).square().mean()


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: (x @ self.weight.T).sin(), x, use_reentrant=False)


@pytest.mark.parametrize(("layer", "loss"), [(Recomputed, penalised), (nn.Linear, transformed)])
def test_a_backward_pass_inside_the_loss_recomputes_with_the_same_casts(mesh, layer, loss):
    assert_near_float32(lambda: layer(4, 4, bias=False), mesh, loss)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bare", "non-reentrant", "attention", "BatchNorm without statistics"])
def test_compiled_blocks_cast_within_their_graph(name):
    def build():
        return nn.Sequential(nn.Sequential(MODULES[name](), nn.Tanh()), nn.Sequential(nn.Identity()))

    with fresh_compiler(mesh := shared_mesh(data=2)) as graphs:
        assert_near_float32(build, mesh, compile=True)
        assert graphs() == 1


def test_each_rule_is_for_an_operation_of_torch():
    spaces = [torch, torch.Tensor, F, torch.linalg, torch.fft]
    short = {name: name.removeprefix("linalg_").removeprefix("fft_") for name in RULES}
    assert [name for name in RULES if not any(hasattr(space, short[name]) for space in spaces)] == []


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.norm = nn.Parameter(torch.ones(())), nn.LayerNorm(2)

    def forward(self, t):
        return t.sin() * self.gain, self.norm(torch.stack([t, t + 0.5], 1))


def test_a_timestep_is_not_rounded_before_it_is_used(mesh):
    model, t = Conditioned(), torch.tensor([998.39, 771.3, 513.7])
    waves, normed = evaluated(model, lambda model, t: model(t), t, mesh)
    assert_equal(waves, t.sin())
    assert_equal(normed, torch.tensor([[-1, 1]] * 3, dtype=torch.bfloat16))


def test_a_loss_function_runs_in_float32(mesh):
    def total(model, x):
        return F.cross_entropy(model(x).expand(20_000, -1), torch.zeros(20_000, dtype=torch.long), reduction="sum")[
            None
        ]

    model, x = nn.Linear(4, 100), torch.zeros(3, 4)
    expected = total(model, x[:1]).detach().expand(3)
    assert expected[0] > torch.finfo(torch.float16).max
    torch.testing.assert_close(evaluated(model, total, x, mesh, "fp16"), expected, rtol=1e-3, atol=0)


class HandNormed(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True))


def test_a_square_does_not_overflow(mesh):
    model, x = HandNormed(4, 4), torch.full((3, 4), 3000.0)
    assert nn.Linear.forward(model, x).square().max() > torch.finfo(torch.float16).max
    normed = evaluated(model, lambda model, x: model(x), x, mesh, "fp16")
    torch.testing.assert_close(normed, model(x), rtol=0, atol=0.01)


def test_a_sum_of_log_probabilities_is_not_rounded(mesh):
    def scores(model, x):
        logits = model(x)
        return logits, logits.log_softmax(-1)[..., 0].sum(-1)

    logits, totals = evaluated(nn.Linear(4, 50), scores, torch.randn(3, 200, 4), mesh)
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(totals, logits.float().log_softmax(-1)[..., 0].sum(-1))


def test_a_product_with_out_dtype_keeps_its_float32_accumulator(mesh):
    """TRL's chunked loss adds up its gradients so on CUDA. A CPU has no such kernel, so this looks at the operands."""

    def first_operand(w, x):
        class Looking(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return args[0] if func.overloadpacket is torch.ops.aten.addmm else func(*args, **kwargs or {})

        total, half = torch.ones(2, 2), torch.ones(2, 2).bfloat16()
        with Looking():
            return str(torch.addmm(total, half, half, out_dtype=torch.float32).dtype)

    assert (
        fz.evaluate(first_operand, precision="bf16")(fz.shard(torch.ones(2), fz.P(), mesh), torch.ones(3))
        == "torch.float32"
    )


def test_a_named_dtype_and_a_weight_are_not_widened(mesh):
    def dtypes(model, x):
        h = model(x)
        values = h.exp(), h.sum(dtype=torch.bfloat16), h.softmax(-1, torch.bfloat16), model.weight.square()
        return " ".join(str(value.dtype).removeprefix("torch.") for value in values)

    assert evaluated(nn.Linear(4, 4), dtypes, torch.randn(3, 4), mesh) == "float32 bfloat16 bfloat16 bfloat16"


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return (x / 3) @ self.weight.tril()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.router = nn.Linear(4, 4), Gate(), nn.Linear(4, 4)

    def forward(self, x):
        h = self.stem(x)
        return h, self.gate(h), self.router(h), h @ self.router.weight.T, self.stem(self.router(h))


def test_what_is_kept_in_float32_computes_in_float32(mesh):
    model, precision = Routed(), fz.Precision("bf16", keep_fp32=["gate.*", "router.*"])
    h, *kept, after = evaluated(model, lambda model, x: model(x), torch.randn(3, 4), mesh, precision)
    assert h.dtype == after.dtype == torch.bfloat16
    h = h.float()
    torch.testing.assert_close(kept, [model.gate(h), model.router(h), h @ model.router.weight.T])


class Listed(nn.Module):
    _keep_in_fp32_modules = ("wo",)
    _keep_in_fp32_modules_strict = ("norms.*.weight",)

    def __init__(self):
        super().__init__()
        self.wi, self.wo, self.two = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.norms = nn.ModuleList([nn.LayerNorm(4)])


def in_float32(params, x):
    return " ".join(sorted(name for name, weight in params.items() if weight.dtype == torch.float32))


@pytest.mark.parametrize(
    ("precision", "kept"), [("bf16", "0.norms.0.weight"), ("fp16", "0.norms.0.weight 0.two.weight 0.wo.weight")]
)
def test_a_models_own_list_follows_its_weights(mesh, tmp_path, precision, kept):
    params, apply = fz.functional(nn.Sequential(Listed()))
    trainer = fz.zero(lambda p, x: sum(w.float().sum() for w in p.values()), fz.optim.sgd(), mesh, precision=precision)
    trained = trainer.step(trainer.init(params), torch.ones(3))[0].params
    fz.save(tmp_path / "weights", trained)
    for each in trained, fz.load(tmp_path / "weights"), fz.unshard(trained):
        assert fz.evaluate(in_float32, precision=precision)(fz.shard(each, fz.P("data"), mesh), torch.ones(3)) == kept

    copies = fz.shard({name: weight.detach().clone() for name, weight in params.items()}, fz.P("data"), mesh)
    bound = fz.evaluate(lambda p, x: in_float32(dict(apply.bind(p).named_parameters()), x), precision=precision)
    assert bound(copies, torch.ones(3)) == kept


def test_diffusers_lists_whole_names_for_both_dtypes(mesh):
    base = type("ModelMixin", (nn.Module,), {"__module__": "diffusers.models.modeling_utils"})
    params, _ = fz.functional(type("Model", (Listed, base), {})(), mesh)
    assert fz.evaluate(in_float32, precision="bf16")(params, torch.ones(3)) == "wo.weight"


@pytest.mark.long
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_weights_in_float32_are_those_that_transformers_keeps(mesh, tmp_path, precision):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    theirs = T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=precision)
    params, _ = fz.from_pretrained(T5ForConditionalGeneration, tmp_path, mesh)
    kept = fz.evaluate(in_float32, precision=precision)(params, torch.ones(3))
    assert kept == in_float32(dict(theirs.named_parameters()), None)
    assert bool(kept) == (precision == torch.float16)


class Params4bit(nn.Parameter):
    """As bitsandbytes' with a `quant_storage`: the bytes of its values are codes."""


class Quantised(nn.Module):
    def __init__(self, storage):
        super().__init__()
        codes = torch.randint(100, (6, 4), dtype=torch.uint8).view(storage)
        self.weight = (nn.Parameter if storage.itemsize == 1 else Params4bit)(codes, requires_grad=False)
        self.scale = nn.Parameter(torch.rand(6, 1) / 100, requires_grad=False)

    def unpacked(self):
        return self.weight.view(torch.uint8) * self.scale

    def forward(self, x):
        return F.linear(x, self.unpacked().to(x.dtype))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("storage", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.long)])
def test_packed_weights_are_never_cast(mesh, stage, storage, quantize):
    def loss_fn(params, x):
        model = apply.bind(params)
        output = model(x)
        assert output.dtype == torch.bfloat16
        return fz.Loss(output.float().mean(), aux=(model[1].weight.view(torch.uint8).int() - codes).abs().max())

    model = nn.Sequential(nn.Linear(4, 4), Quantised(storage))
    (params, apply), codes = fz.functional(model), model[1].weight.view(torch.uint8)
    options = {"quantize": fz.Quantize(weights=quantize)} if quantize and storage == torch.float32 else {}
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, stage=stage, precision="bf16", **options)
    assert trainer.step(trainer.init(params), torch.randn(3, 4))[1].aux == 0


@pytest.mark.long
def test_compiled_code_keeps_the_same_weights_in_float32():
    model, x = nn.Sequential(Routed(), Routed()), torch.randn(4, 4)
    params, apply = fz.functional(model, mesh := shared_mesh(data=2))
    precision = fz.Precision("bf16", keep_fp32=["*.gate.*", "*.router.*"])
    with fresh_compiler(mesh) as graphs:
        fast, eager = (
            fz.evaluate(lambda p, x: apply.bind(p)[0](x), precision=precision, compile=compile)(params, x)
            for compile in (True, False)
        )
        assert graphs() == 1
    assert_equal(fast, eager)

import collections
import copy
import functools
import gc
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.nn.wrap_policy import find_units
from tests.support import reference
from tests.support.checks import assert_close, assert_equal

pytestmark = pytest.mark.sweep


def check_module(model, loss, batch, mesh, stage):
    """`loss(forward, batch)` through `functional`, against the module itself, on weights that it did not have."""
    params, apply = fz.functional(model)
    twin = copy.deepcopy(model) if not hasattr(model, "rebuilt") else model.rebuilt()
    with torch.no_grad():
        for leaf in twin.parameters():
            leaf.add_(torch.randn_like(leaf) / 10)
    leaves = dict(twin.named_parameters())
    expected = dict.fromkeys(leaves, 0)
    for piece in reference.pieces(batch, mesh.size, 1):  # weighted after backward, in which a module may round
        for name, grad in zip(leaves, reference.gradients(loss(twin, piece), leaves.values()), strict=True):
            expected[name] = expected[name] + grad * len(piece["x"]) / len(batch["x"])

    trainer = fz.zero(lambda p, b: loss(functools.partial(apply, p), b), fz.optim.sgd(), mesh, stage=stage)
    state = trainer.init(params | leaves)
    for _ in range(2):
        grads = fz.unshard(trainer.gradients(state, batch)[2])
        assert_close({name: grads[name] for name in leaves}, expected)
    assert all(leaf.grad is None for leaf in model.parameters())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh())] * 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x) + x @ self.blocks[0][0].weight


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.stem = reentrant, nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Indirect(nn.Module):
    """Reaches its weights by every route but attribute access."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.steps = [self.a, self.b.forward, lambda x: self.a(x), functools.partial(torch.mul, self.scale)]
        self.b.register_forward_hook(lambda module, args, output: output * self.scale)

    def forward(self, x):
        return self.b(functools.reduce(lambda x, step: step(x).tanh(), self.steps, x))

    def rebuilt(self):
        return Indirect()  # a deep copy would share the closures


Parts = collections.namedtuple("Parts", "inner")


class Entangled(nn.Module):
    """Keeps a layer in records, shares a list with a hook, and assigns to buffers that forward has used."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.seen = nn.Linear(4, 4), nn.Linear(4, 4), []
        self.parts = types.SimpleNamespace(more=Parts(self.b))
        self.handle = self.a.register_forward_hook(lambda module, args, output, seen=self.seen: seen.append(output))
        self.a.register_load_state_dict_pre_hook(print)
        self.scale = nn.Buffer(torch.ones(4))

    def forward(self, x):
        self.seen.clear()
        self.scale = torch.full((4,), 2.0)
        y = self.parts.more.inner(self.a(x).tanh()) * self.scale + sum(self.seen)
        self.scale = self.scale * 3
        return y

    def rebuilt(self):
        return Entangled()


MODULES = {
    "entangled": Entangled,
    "compiled": lambda: torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), backend="eager"),
    "tied": Tied,
    "recurrent": lambda: Recurrent(4, 3, num_layers=2, batch_first=True),
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 2, 3), nn.BatchNorm1d(2), nn.PReLU(), nn.GroupNorm(1, 2)),
    "reentrant": lambda: Checkpointed(True),
    "non-reentrant": lambda: Checkpointed(False),
    "indirect": Indirect,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("stage", [1, 3])
def test_gradients_equal_the_modules_own(mesh, stage, name):
    batch = {"x": torch.randn(7, 5, 4)}
    check_module(MODULES[name](), lambda forward, b: forward(b["x"]).sin().mean(), batch, mesh, stage)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tied_llama_with_its_own_checkpointing(mesh, reentrant):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(
        {"use_reentrant": reentrant}
    )

    def loss(forward, batch):
        return forward(input_ids=batch["x"], use_cache=False).logits.sin().mean()

    check_module(model, loss, {"x": torch.randint(11, (3, 5))}, mesh, stage=3)


@pytest.mark.long
@pytest.mark.parametrize("called_before", [False, True])
def test_a_mixture_of_experts_keeps_its_router_loss_on_fresh_workers(called_before):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.set_default_dtype(torch.float32)
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True, router_aux_loss_coef=1.0))
    tokens = torch.randint(11, (1, 5))
    expected = (model if called_before else copy.deepcopy(model))(tokens, labels=tokens).loss.detach()
    with fz.Mesh(data=1, device="cpu") as mesh:
        params, apply = fz.functional(model, mesh)
        torch.testing.assert_close(fz.evaluate(lambda p, x: apply(p, x, labels=x).loss)(params, tokens), expected)


def test_apply_outlives_its_module(mesh):
    model = nn.Linear(4, 4)
    model.handle = model.register_forward_hook(lambda module, args, output: output * 0)
    params, apply = fz.functional(model, mesh)
    del model
    gc.collect()
    assert fz.evaluate(apply)(params, torch.ones(3, 4)).count_nonzero() == 0


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.now, self.before = nn.Buffer(torch.ones(1)), nn.Buffer(torch.zeros(1))
        self.calls = nn.Buffer(torch.zeros(()), persistent=False)

    def forward(self, x):
        self.before, self.now = self.now, x
        self.now += 1
        return self.calls.add_(1)


@pytest.mark.parametrize("call", [lambda apply, p, x: apply(p, x), lambda apply, p, x: apply.bind(p)(x)])
def test_assigned_buffers_reach_params_and_others_start_afresh(call):
    params, apply = fz.functional(Delayed())
    assert [call(apply, params, torch.tensor([x])) for x in (10.0, 20.0)] == [1, 1]
    assert (params["before"], params["now"]) == (11, 21)


def test_params_are_named_as_in_the_state_dict_with_a_tie_once(mesh):
    model = nn.Sequential(Tied(), nn.BatchNorm1d(4))
    model.register_buffer("table", torch.ones(2), persistent=False)
    model[1].bias.requires_grad_(False)
    params = fz.unshard(fz.functional(model, mesh)[0])
    repeats = {"0.head.weight", "0.blocks.1.0.weight", "0.blocks.1.0.bias"}
    assert_equal(
        {k: v.data for k, v in params.items()}, {k: v for k, v in model.state_dict().items() if k not in repeats}
    )
    assert isinstance(params["1.running_mean"], nn.Buffer) and isinstance(params["1.bias"], nn.Parameter)


@pytest.mark.parametrize("wrap", [lambda f: f, fz.remat], ids=["bare", "remat"])
def test_batch_norm_matches_plain_pytorch(mesh, stage, wrap):
    model = nn.BatchNorm1d(2)
    params, apply = fz.functional(model)
    x = torch.randn(12, 2) + torch.tensor([-5.0, 0, 5]).repeat_interleave(4)[:, None]
    trainer = fz.zero(lambda p, x: wrap(apply)(p, x).sin().mean(), fz.optim.sgd(), mesh, stage=stage)
    after = fz.unshard(trainer.step(trainer.init(params), x)[0].params)
    assert_close(after["running_mean"], 0.1 * x.mean(0))
    assert_close(after["running_var"], 0.9 + 0.1 * x.view(3, 4, 2).var(1).mean(0))
    assert (after["num_batches_tracked"], model.num_batches_tracked) == (1, 0)


@pytest.mark.parametrize("inner_transform", [False, True])
def test_recomputation_sees_the_buffers_that_forward_saw(inner_transform):
    """Spectral norm's output depends on a buffer that each forward pass advances."""
    model, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), torch.randn(3, 4)
    model.parametrizations.weight.original.data.normal_()
    params, apply = fz.functional(copy.deepcopy(model))

    def forward(params, x):
        y = apply(params, x)
        return torch.func.grad(lambda y: y.square().sum() / 2)(y) if inner_transform else y

    fz.remat(forward)(params, x).sin().sum().backward()
    model(x).sin().sum().backward()
    assert_close([params[name].grad for name, _ in model.named_parameters()], [p.grad for p in model.parameters()])
    assert_close([params[name] for name, _ in model.named_buffers()], list(model.buffers()))


def test_modes_are_twins_and_bind_gives_a_module():
    model = nn.Sequential(nn.Linear(4, 50), nn.Dropout())
    params, apply = fz.functional(model)
    x, doubled = torch.randn(4), {name: 2 * leaf for name, leaf in params.items()}
    assert_close(apply.eval()(params, x), model[0](x))
    assert (apply(params, x) == 0).any() and (apply.eval().train()(params, x) == 0).any() and model.training
    assert_close(apply.bind(doubled)[0](x), 2 * model[0](x))


def test_apply_composes_with_torch_func():
    params, apply = fz.functional(model := Tied())
    x = torch.randn(3, 4)

    def transformed(forward):
        gradient = torch.func.grad(lambda p, x: forward(p, x).sin().sum())
        per_example = torch.func.vmap(gradient, (None, 0))(params, x)
        return per_example, torch.func.jvp(lambda p: gradient(p, x), (params,), (params,))

    assert_close(transformed(apply), transformed(functools.partial(torch.func.functional_call, model)))


def test_a_unit_is_a_repeated_block_or_a_single_layer():
    model = GPT(8, 4, 8, layers=2, heads=2)
    names = [name for name, _ in model.named_modules()]
    sizes = {names[index]: len(slots) for index, slots in find_units(model).items()}
    assert sizes == {"tokens": 1, "positions": 1, "blocks.0": 12, "blocks.1": 12, "norm": 2, "head": 1}


def test_bad_input(mesh):
    params, apply = fz.functional(nn.Linear(2, 2))
    hooked, stale = nn.Linear(2, 2), nn.Linear(2, 2)
    hooked.bias.register_hook(torch.zeros_like)
    stale.transposed = stale.weight.T
    for call, message in [
        (lambda: fz.functional(hooked), "gradient hooks.*\n  bias"),
        (lambda: torch.ones(2) @ fz.functional(stale)[1].bind(params).transposed, "attribute transposed"),
        (lambda: fz.functional(params), "takes an nn.Module"),
        (lambda: fz.functional(nn.LazyLinear(2)), "lazy parameters"),
        (lambda: fz.functional(nn.Linear(2, 2), specs=fz.P()), "specs need a mesh"),
        (lambda: apply(torch.ones(2)), "params first"),
        (lambda: apply({"weight": 1, "bais": 2}, torch.ones(2)), "bias: missing\n  bais: unexpected"),
        (lambda: apply(fz.shard(params, fz.P(), mesh), torch.ones(2)), "fz.evaluate"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            call()


@pytest.mark.parametrize(
    "precision", ["bf16", fz.Precision("fp16", loss_scale=64, keep_fp32=["4.*", "0.bias"])], ids=["bf16", "fp16"]
)
def test_a_convolutional_net_takes_float32_images_in_mixed_precision(mesh, stage, precision):
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4), nn.Linear(4, 1)
    )
    (params, apply), images = fz.functional(model), torch.randn(12, 2, 4, 4)
    trainer = fz.zero(
        lambda p, x: apply(p, x).float().square().mean(), fz.optim.sgd(), mesh, stage=stage, precision=precision
    )
    state, _, grads = trainer.gradients(trainer.init(params), images)
    sum(model(piece).square().mean() / 3 for piece in images.chunk(3)).backward()
    for name, leaf in model.named_parameters():
        torch.testing.assert_close(fz.unshard(grads[name]), leaf.grad, rtol=0, atol=0.01)
    assert state.params["1.running_var"].dtype == torch.float32


def test_empty_containers_are_a_copys_own_and_stay_shared_within_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    first, second = model
    first.alone, first.twice, first.inner = [], [], {}
    second.twice, second.outer = first.twice, (first.inner,)
    params, apply = fz.functional(model)
    (a, b), (other, _) = apply.bind(params), apply.bind(params)
    assert a.twice is b.twice and a.inner is b.outer[0]
    for name in ("alone", "twice", "inner"):
        assert len({id(getattr(layer, name)) for layer in (first, a, other)}) == 3 and not getattr(a, name)

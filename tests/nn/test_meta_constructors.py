"""What `__init__` does to tensors on the meta device is done again or refused, and never lost."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.init import trunc_normal_

import fzero as fz


def scale_down(layer):
    layer.weight.data.mul_(0.1)


def orthogonal(layer, gain=2):
    torch.nn.init.orthogonal_(layer.weight, gain)
    return layer


def init_if_linear(layer, std):
    if isinstance(layer, nn.Linear):
        trunc_normal_(layer.weight, std=std)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 50)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(50, 50), nn.LayerNorm(50)) for _ in range(2))
        self.head = nn.Linear(50, 200, bias=False)

    def init_weights(self, layer):
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)


def model(init, reset="", base="Layers"):
    """A class with these statements in `__init__` and in `reset_parameters`. It has no source, as at a prompt."""

    def method(name, body):
        return f" def {name}(self):\n" + "".join(f"  {line}\n" for line in body.split("\n"))

    arguments = "50, 200" if base == "nn.Linear" else ""
    source = f"class Model({base}):\n" + method("__init__", f"super().__init__({arguments})\n{init}")
    namespace = dict(globals(), __name__="__main__", copy=copy, functools=functools)
    exec(source + (method("reset_parameters", reset) if reset else ""), namespace)
    return namespace["Model"]


def born(make, mesh):
    with torch.device("meta"):
        module = make()
    return fz.unshard(fz.functional(module, mesh)[0])


NORMAL = "nn.init.normal_(self.embed.weight, std=0.02)"
TIE = "self.embed.weight = self.head.weight"
CLONES = "self.blocks = nn.ModuleList(copy.deepcopy(self.blocks[0]) for _ in range(2))"
LOST = {
    "nn.init": (model(NORMAL), "embed.weight: set at"),
    "apply": (model("self.apply(self.init_weights)"), "embed.weight, blocks.0.0.weight, blocks.1.0.weight, head"),
    "data in place": (model("self.head.weight.data.normal_(0, 0.02)"), "  head.weight: set at <string>:4"),
    "data assigned": (model("self.head.weight.data = torch.randn(200, 50) * 0.02"), "  head.weight: "),
    "data scaled": (model("self.head.weight.data *= 0.5"), "  head.weight: "),
    "a row of data": (model("self.embed.weight.data[0] = 0"), "  embed.weight: "),
    "a row": (model("with torch.no_grad(): self.embed.weight[0] = 0"), "  embed.weight: "),
    "a new parameter": (model("self.head.weight = nn.Parameter(torch.randn(200, 50) * 0.02)"), "  head.weight: "),
    "a variable": (model("w = self.head.weight.data\nw.zero_()"), "  head.weight: "),
    "a helper": (model("scale_down(self.head)"), "  head.weight: "),
    "a partial": (model("self.apply(functools.partial(init_if_linear, std=0.02))"), "blocks.0.0.weight"),
    "a local function": (model("def f(m): m.weight.data.zero_()\nself.head.apply(f)"), "  head.weight: "),
    "a lambda": (model("self.head.apply(lambda m: m.weight.data.zero_())"), "  head.weight: "),
    "a loop": (model("for name, p in self.named_parameters(): p.data.uniform_()"), "embed.weight"),
    "orthogonal": (model("for block in self.blocks: nn.init.orthogonal_(block[0].weight)"), "  blocks.0.0.weight"),
    "as it is built": (model("self.actor = nn.Sequential(orthogonal(nn.Linear(2, 2)))"), "  actor.0.weight: "),
    "in a list": (model("layers = [orthogonal(nn.Linear(2, 2))]\nself.net = nn.Sequential(*layers)"), ": set at"),
    "by getattr": (model("getattr(self, 'head').weight.data.zero_()"), "  head.weight: "),
    "by state_dict": (model("for x in self.state_dict().values(): x.data.zero_()"), "embed.weight"),
    "loaded": (model("self.head.load_state_dict({'weight': torch.zeros(200, 50)})"), "  head.weight: "),
    "registered": (
        model("self.head.register_parameter('weight', nn.Parameter(torch.zeros(200, 50)))"),
        "  head.weight: ",
    ),
    "copies": (model(f"{CLONES}\nfor b in self.blocks: nn.init.zeros_(b[0].weight)"), "  blocks.0.0.weight"),
    "a table": (model("self.embed = nn.Embedding.from_pretrained(torch.ones(3, 2))"), "  embed.weight: "),
    "another reset": (model(NORMAL, NORMAL.replace("0.02", "0.5")), "  embed.weight: "),
    "another scale": (model("self.w = nn.Parameter(torch.randn(9) * 0.02)", "nn.init.normal_(self.w)"), "  w: "),
    "a reset of others": (model(f"{NORMAL}\nself.reset_parameters()", "scale_down(self.head)"), "  embed.weight: "),
    "after the reset": (model("self.reset_parameters()\nscale_down(self.embed)", NORMAL), "  embed.weight: "),
    "a layer's subclass": (model("self.bias.data.zero_()", base="nn.Linear"), "  bias: "),
    "a layer's new weight": (model("self.bias = nn.Parameter(torch.ones(200))", base="nn.Linear"), "  bias: "),
    "in a submodule": (lambda cls=model("scale_down(self.head)"): nn.Sequential(cls()), "  0.head.weight: "),  # noqa: B008
    "outside": (lambda: (layers := Layers()).apply(layers.init_weights), "head.weight: changed in place"),
}
KEPT = {
    "nothing": Layers,
    "a reset": model("self.reset_parameters()", "self.apply(self.init_weights)\nscale_down(self.head)"),
    "the same in both": model(NORMAL, NORMAL),
    "a shared helper": model("self.apply(self.init_weights)", "self.apply(self.init_weights)"),
    "replaced by the reset": model("self.embed.weight.data.zero_()\nself.reset_parameters()", NORMAL),
    "a layer reset again": model("self.head.reset_parameters()"),
    "a branch not taken": model(f"if self.head.bias is not None: {NORMAL}"),
    "on the cpu": model("self.head = nn.Linear(50, 200, device='cpu')\nself.head.weight.data.zero_()"),
    "other tensors": model("self.data = torch.ones(3, device='cpu').mul_(2)\nself.data[0] = 1"),
    "a local table": model("t = torch.zeros(self.head.weight.shape[0], device='cpu')\nt.data.fill_(1)"),
    "a layer's sizes": model("self.size = self.head.weight.data.shape"),
    "frozen": model("self.embed.weight.requires_grad_(False)"),
    "a hook": model("def f(m, x): m.weight.data.zero_()\nself.head.register_forward_pre_hook(f)"),
    "copies": model(CLONES),
    "its own weight": model("self.weight = nn.Parameter(torch.ones(9))", "nn.init.ones_(self.weight)"),
    "tied to the head": model(TIE),
    "tied to the embedding": model("self.head.weight = self.embed.weight"),
    "tied, then reset": model(f"{TIE}\nself.reset_parameters()", NORMAL),
    "reset, then tied": model(f"self.reset_parameters()\n{TIE}", NORMAL),
    "torch's transformer": lambda: nn.Transformer(50, 2, 2, 2, 60, batch_first=True),
    "torch's layers": lambda: nn.Sequential(
        nn.LSTM(50, 50), nn.Conv2d(50, 50, 3), nn.BatchNorm1d(3), nn.Embedding(50, 50, 0), nn.PReLU()
    ).float(),
}


@pytest.mark.parametrize(("make", "message"), LOST.values(), ids=LOST)
def test_an_initialisation_that_would_be_lost_is_refused(mesh, make, message):
    with pytest.raises(fz.UsageError, match=r"Move that code into a reset_parameters\(\)") as error:
        born(make, mesh)
    assert message in str(error.value)


@pytest.mark.parametrize("make", KEPT.values(), ids=KEPT)
def test_otherwise_the_weights_are_distributed_as_on_the_cpu(mesh, make):
    assert_distributed_alike(born(make, mesh), make())


def assert_distributed_alike(params, module):
    for name, expected in module.named_parameters():
        got, want = (x.square().mean().sqrt().item() for x in (params[name], expected))
        assert got == pytest.approx(want, rel=5 / expected.numel() ** 0.5), name


def test_a_parents_reset_may_replace_a_submodules_initialisation(mesh):
    inner = model("self.embed.weight.data.zero_()")

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner()
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.inner.embed.weight, std=0.02)

    assert_distributed_alike(born(Outer, mesh), Outer())


@pytest.mark.long
def test_a_subclass_of_a_transformers_model(mesh):
    import transformers as hf

    from tests.support.hub import DECODER

    class Scorer(hf.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model, self.score = hf.LlamaModel(config), nn.Linear(16, 50)
            self.score.weight.data.fill_(1)
            self.post_init()

    class ZeroScorer(Scorer):
        def __init__(self, config):
            super().__init__(config)
            self.score.weight.data.zero_()

    config = hf.LlamaConfig(**DECODER)
    assert_distributed_alike(born(lambda: Scorer(config), mesh), Scorer(config))
    with pytest.raises(fz.UsageError, match=r"  score\.weight: set at"):
        born(lambda: ZeroScorer(config), mesh)

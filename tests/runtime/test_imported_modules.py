"""Local workers see imported modules as the program has them now, patches of libraries included."""

import functools
import importlib
import itertools
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.runtime.local.controller import Workers
from tests.support.meshes import each_rank

_numbers = itertools.count()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write(source)` imports a new module, and `write(source, module)` edits that one's file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source, module=None):
        name = module.__name__ if module else f"own_module_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return write


def on_ranks(mesh, function):
    first, *others = each_rank(mesh, lambda rank: function())
    assert others == [first] * len(others)
    return first


def test_globals_are_those_of_the_moment(mesh, write):
    config = write("""
        import logging, threading, torch
        SCALE, TABLE, LARGE = 1, {"shift": 0}, torch.zeros(2**18)
        SHARED = {"lock": threading.Lock(), "power": 1}
        MISSING, logger = object(), logging.getLogger(__name__)
        def value(x=MISSING):
            logger.debug("called")
            with SHARED["lock"]:
                return x is MISSING and SCALE ** SHARED["power"] + TABLE["shift"] + LARGE[0].item()
    """)
    value = config.value

    def imported_late():
        return importlib.import_module(config.__name__).SCALE

    for change in ["pass", "SCALE = 3", "TABLE['shift'] = 10", "LARGE[0] = 100", "SHARED['power'] = 2", "SCALE = 1"]:
        exec(change, vars(config))
        assert on_ranks(mesh, value) == value()
        assert on_ranks(mesh, imported_late) == config.SCALE


def test_a_modules_counters_move_on_and_can_be_reset(mesh, write):
    module = write("""
        calls = 0
        class Meter:
            total = 0
        def _make():
            count = 0
            def inner():
                nonlocal count
                count += 100
                return count
            return inner
        inner = _make()
        def advance():
            global calls
            calls += 1
            Meter.total += 10
            return calls + Meter.total + inner()
    """)
    advance = module.advance
    assert [on_ranks(mesh, advance) for _ in range(2)] == [111, 222] and module.calls == 2
    module.calls = module.Meter.total = 0
    assert on_ranks(mesh, advance) == 311 and advance() == 422


MODEL = """
    import dataclasses, functools, torch
    @functools.cache
    def helper(x):
        return x + {number}
    @dataclasses.dataclass
    class Options:
        shift: int = {number}
        {field}
    class Base(torch.nn.Module):
        def forward(self, x):
            return x * {number}
    class Model(Base):
        @staticmethod
        def extra():
            return {number}
        {forward}
    @torch.no_grad()
    def run():
        return Model()(5) + Model.extra() + helper(0) + Options().shift + len(dataclasses.fields(Options))
"""
FORWARD = "def forward(self, x): return super().forward(x) + 1000"


def test_a_module_is_as_it_was_imported_or_reloaded_whatever_its_file_says(mesh, write):
    module = write(MODEL.format(number=1, field="", forward=FORWARD))
    write(MODEL.format(number=20, field="", forward=FORWARD), module)  # before the workers import it
    assert on_ranks(mesh, module.run) == module.run() == 1009
    old = module.Model()
    for number, field, forward in [(20, "", FORWARD), (300, "more: int = 0", ""), (4000, "", FORWARD)]:
        importlib.reload(write(MODEL.format(number=number, field=field, forward=forward), module))
        assert on_ranks(mesh, module.run) == module.run()
        assert on_ranks(mesh, lambda: (old(1), module.helper(1))) == (1001, 1 + number)


def test_a_patched_class_of_ones_own(mesh, write, monkeypatch):
    model = write(MODEL.format(number=1, field="", forward=FORWARD)).Model()
    assert on_ranks(mesh, lambda: model(1)) == 1001
    monkeypatch.setattr(type(model).__base__, "forward", lambda self, x: 7)
    assert on_ranks(mesh, lambda: model(1)) == 1007
    monkeypatch.delattr(type(model), "forward")
    assert on_ranks(mesh, lambda: model(1)) == 7


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


PATCHES = {
    "a method": (nn.GELU, "forward", lambda self, x: 100 * x),
    "a wrapped method": (nn.GELU, "forward", doubled(nn.GELU.forward)),
    "an added method": (nn.GELU, "__call__", lambda self, x: -x),
    "a function": (F, "gelu", doubled(F.gelu)),
    "a function of the same library": (F, "layer_norm", lambda x, *args: x),
    "a method of the same library": (nn.GELU, "forward", nn.Tanh.forward),
    "a function two calls away": (torch, "layer_norm", doubled(torch.layer_norm)),
    "a method of tensors": (torch.Tensor, "square", lambda self: self.abs()),
}


@pytest.mark.sweep(4)
@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_of_torch_and_its_undoing_are_honoured(mesh, monkeypatch, patch):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU()), torch.randn(3, 3)
    params, apply = fz.functional(model)
    trainer = fz.zero(lambda p, x: apply(p, x).square().mean(), fz.optim.sgd(), mesh)
    state = trainer.init(params)

    def loss():
        found = trainer.step(state, x)[1].loss
        assert found == pytest.approx(model(x).square().mean().item())
        return found

    usual = loss()
    with monkeypatch.context() as patching:
        patching.setattr(*PATCHES[patch], raising=False)
        assert loss() != pytest.approx(usual)
    assert loss() == usual


def test_a_patch_made_on_import_can_be_undone(write):
    usual = nn.Softsign.forward
    try:
        patcher = write("import torch; torch.nn.Softsign.forward = lambda self, x: 9 * x; ONE = 1.0")
        with fz.Mesh(data=1, device="cpu") as mesh:

            def apply():
                return nn.Softsign()(torch.tensor(patcher.ONE)).item()

            assert on_ranks(mesh, apply) == 9
            nn.Softsign.forward = usual
            assert on_ranks(mesh, apply) == 0.5
    finally:
        nn.Softsign.forward = usual


def test_a_patch_that_cannot_be_sent_is_refused_where_it_matters(mesh, monkeypatch):
    lock, layer = threading.Lock(), nn.GELU()
    monkeypatch.setattr(nn.GELU, "forward", lambda self, x: lock and x)
    with pytest.raises(fz.UsageError, match=r"(?s)activation\.GELU\.forward.*torchrun"):
        on_ranks(mesh, lambda: layer(torch.ones(())))
    assert on_ranks(mesh, lambda: 1) == 1


def test_a_steady_call_asks_the_workers_nothing(mesh, write, monkeypatch):
    module = write("calls = 0\ndef advance():\n    global calls\n    calls += 1")
    on_ranks(mesh, module.advance)
    monkeypatch.setattr(Workers, "_ask", lambda *args: pytest.fail("it asked"))
    on_ranks(mesh, module.advance)
    assert module.calls == 2


@pytest.mark.long
def test_patches_of_transformers(monkeypatch):
    import transformers
    from transformers.models.llama import modeling_llama as llama

    def rotate_nothing(q, k, *args, **kwargs):
        return 9 * q, 9 * k

    def attend_to_self(module, query, key, value, *args, **kwargs):
        return value.transpose(1, 2), None

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, initializer_range=0.5, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(11, (2, 5))
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", doubled(llama.LlamaRMSNorm.forward))  # before the mesh starts
    seen = set()
    with fz.Mesh(data=2, device="cpu") as mesh:

        def compare():
            params, apply = fz.functional(model)
            trainer = fz.zero(lambda p, ids: apply(p, ids).logits.square().mean(), fz.optim.sgd(), mesh)
            loss = trainer.step(trainer.init(params), ids)[1].loss
            assert loss == pytest.approx(model(ids).logits.square().mean().item()) and loss not in seen
            seen.add(loss)

        compare()
        monkeypatch.setattr(llama, "apply_rotary_pos_emb", rotate_nothing)
        compare()
        monkeypatch.setitem(registry._global_mapping, "own", attend_to_self)  # as `register` does
        config._attn_implementation = "own"
        compare()
        monkeypatch.setitem(registry._local_mapping, "own", lambda *args, **kwargs: (args[1].transpose(1, 2), None))
        compare()
        config._attn_implementation = "sdpa"
        monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention))
        compare()
        monkeypatch.undo()
        compare()

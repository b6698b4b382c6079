"""QLoRA against plain transformers with peft and bitsandbytes."""

import copy
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fzero as fz
from fzero import torch_private
from fzero.interop.huggingface.store import Store
from fzero.nn.quantised import packing
from fzero.runtime.rank import current_rank
from fzero.training.grads.graph import nodes_since
from tests.support.checks import assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.memory import peak_growth
from tests.support.meshes import shared_mesh
from tests.support.processes import ROOT, output_of, python
from tests.support.qlora import (
    CAUSAL,
    TOKENS,
    assert_trains_like,
    four_bits,
    lora,
    loss_of,
    plain_model,
    plain_results,
    save_base,
    save_in_each_process,
    trainer_of,
)
from tests.support.storages import peaks_of

pytestmark = pytest.mark.float32
BF16 = torch.bfloat16
CONFIGS = {
    "nf4": {},
    "fp4": {"quant_type": "fp4", "use_double_quant": False},
    "bf16": {"compute_dtype": BF16, "quant_storage": BF16},
    "skips": {"skip": ["lm_head", "o_proj", "c_fc"], "quant_storage": torch.float32},
}


@pytest.fixture
def base(tmp_path):
    return save_base(tmp_path / "base")


def both(folder, mesh, adapt=None, way="config", config=None, **options):
    """The plain model, and fzero's params and apply for it, by one of the three ways in."""
    adapt, config = adapt or lora(), config or four_bits()
    if way == "stored":
        quantised = plain_model(folder, quantization_config=config, **options)
        save_in_each_process(quantised, folder := folder.with_name("4bit"))
    else:
        options["quantization_config"] = config
    model = plain_model(folder, adapt, **options)
    if way == "functional":
        return model, *fz.functional(model, mesh)
    return model, *fz.from_pretrained(CAUSAL, folder, mesh, adapt=adapt, **options)


def as_bytes(tensors):
    """Codes that are stored as floats may read as NaN."""
    return {name: x.flatten().view(torch.uint8) for name, x in tensors.items()}


def logits_of(apply, params):
    return fz.evaluate(lambda p, ids: apply.eval()(p, input_ids=ids).logits)(params, TOKENS)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("way", ["config", "stored", "functional"])
@pytest.mark.parametrize(
    "family, config", [*(("llama", name) for name in CONFIGS), ("gpt2", "bf16"), ("gpt2", "skips"), ("mixtral", "nf4")]
)
def test_codes_losses_and_gradients_are_those_of_plain_peft(mesh, tmp_path, way, family, config):
    model, params, apply = both(
        save_base(tmp_path / "base", family), mesh, way=way, config=four_bits(**CONFIGS[config])
    )
    ours = apply.bind(fz.unshard(params)).state_dict()
    assert_equal(as_bytes(ours), as_bytes(model.state_dict()))
    assert_trains_like(model, params, apply, mesh)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("checkpoint", [None, "reentrant", "plain"])
def test_prepared_for_kbit_training(mesh, base, stage, checkpoint):
    prepare = {"use_gradient_checkpointing": bool(checkpoint)}
    prepare["activation_checkpointing_kwargs"] = {"use_reentrant": checkpoint == "reentrant"}
    model, params, apply = both(base, mesh, lora(prepare), config=four_bits(**CONFIGS["bf16"]), dtype=BF16)
    assert {leaf.dtype for leaf in params.values()} == {torch.float32, torch.uint8}
    assert model.is_activation_checkpointing == bool(checkpoint)
    assert_trains_like(model, params, apply, mesh, stage=stage)


@pytest.mark.long
def test_precision_leaves_the_packed_weights_alone(mesh, base, stage):
    model, params, apply = both(base, mesh, config=four_bits(**CONFIGS["bf16"]))
    for weight in model.parameters():
        if not isinstance(weight, bnb.nn.Params4bit):
            weight.data = weight.data.to(BF16)
    assert_trains_like(model, params, apply, mesh, 2e-2, stage=stage, precision="bf16")


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_under_torchs_autocast(mesh, tmp_path, family):
    def autocast_loss(model, ids):
        with torch.autocast("cpu", BF16):
            return loss_of(model, ids)

    assert_trains_like(*both(save_base(tmp_path / "base", family), mesh), mesh, loss_of=autocast_loss)


@pytest.mark.long
@pytest.mark.parametrize("options", [{"use_dora": True}, {"bias": "all"}, {"modules_to_save": ["ln_f"]}], ids=str)
@pytest.mark.parametrize("way", ["config", "functional"])
def test_other_adapters(mesh, tmp_path, options, way):
    assert_trains_like(*both(save_base(tmp_path / "base", "gpt2"), mesh, lora(**options), way), mesh)


@pytest.mark.long
@pytest.mark.parametrize("option", ["compile", "offload", "hpz", "microbatches", "strict"])
def test_other_options_of_a_step(base, tmp_path, option):
    mesh = shared_mesh(replica=2, data=2) if option == "hpz" else shared_mesh(option == "strict", data=3)
    offload = {"offload": fz.Offload(params=tmp_path)} if option == "offload" else {}
    params, apply = fz.from_pretrained(CAUSAL, base, mesh, adapt=lora(), quantization_config=four_bits(), **offload)
    assert all(("on disk" in repr(leaf)) == bool(offload) for leaf in params.values())
    options = {"compile": {"compile": True}, "hpz": {"hpz": True}, "microbatches": {"microbatches": 2}}.get(
        option, offload
    )
    with fresh_compiler(mesh):
        assert_trains_like(plain_model(base, lora(), quantization_config=four_bits()), params, apply, mesh, **options)


@pytest.mark.long
@pytest.mark.parametrize("way", ["config", "stored"])
@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files(mesh, base, way, zipped):
    config = {"quantization_config": four_bits()}
    if way == "stored":
        plain_model(base, **config).save_pretrained(base)
        config = {}
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    model = plain_model(base, lora(), **config)
    assert_trains_like(
        model, *fz.from_pretrained(CAUSAL, base, mesh, adapt=lora(), use_safetensors=False, **config), mesh
    )


@pytest.mark.long
def test_under_torchrun():
    tests = [
        f"{__file__}::test_codes_losses_and_gradients_are_those_of_plain_peft[llama-nf4-{way}]"
        for way in ("config", "stored")
    ]
    command = python("-m", "pytest", "-xq", "-p", "no:cacheprovider", *tests, ranks=3, cwd=ROOT)
    assert output_of(command).count("2 passed") == 3


def test_checkpoints_and_the_exported_adapter(mesh, base, tmp_path):
    model, params, apply = both(base, mesh)
    trainer = trainer_of(apply, mesh)
    state, _ = trainer.step(trainer.init(params), TOKENS)
    fz.save(tmp_path / "state", state)
    fz.save_pretrained(tmp_path / "adapter", state.params, apply)

    other = shared_mesh(data=2)
    zeros = {name: torch.nn.Parameter(x * 0, x.requires_grad) for name, x in fz.unshard(params).items()}
    like = trainer_of(apply, other).init(zeros)
    assert_equal(fz.unshard(fz.load(tmp_path / "state", like=like).params), fz.unshard(state.params))

    reopened = plain_model(
        base, lambda m: peft.PeftModel.from_pretrained(m, tmp_path / "adapter"), quantization_config=four_bits()
    )
    torch.testing.assert_close(reopened(TOKENS).logits, logits_of(apply, state.params))
    assert not torch.allclose(reopened(TOKENS).logits, model(TOKENS).logits, atol=1e-3)


@pytest.mark.long
def test_a_checkpoint_of_nf4_does_not_load_as_fp4(mesh, base, tmp_path):
    nf4, fp4 = (
        fz.from_pretrained(CAUSAL, base, mesh, quantization_config=four_bits(kind))[0] for kind in ("nf4", "fp4")
    )
    fz.save(tmp_path / "state", nf4)
    with pytest.raises(fz.Error, match="fp4_scales"):
        fz.load(tmp_path / "state", like=fp4)


@pytest.mark.long
@pytest.mark.parametrize("way", ["config", "stored", "functional"])
@pytest.mark.parametrize("family, config", [("llama", "fp4"), ("gpt2", "bf16"), ("mixtral", "nf4")])
def test_a_model_without_adapters_is_saved_as_transformers_saves_it(mesh, tmp_path, way, family, config):
    base = save_base(tmp_path / "base", family)
    model, params, apply = both(base, mesh, lambda model: model, way, four_bits(**CONFIGS[config]))
    fz.save_pretrained(tmp_path / "ours", params, apply)
    if way != "stored":  # transformers cannot save that one again
        model.save_pretrained(tmp_path / "4bit")
    ours, theirs = (load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "4bit"))
    assert {key: (x.dtype, x.shape) for key, x in ours.items()} == {k: (x.dtype, x.shape) for k, x in theirs.items()}
    assert_equal(as_bytes(ours), as_bytes(theirs))
    assert len({(tmp_path / folder / "config.json").read_text() for folder in ("ours", "4bit")}) == 1


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Merge lora")
def test_a_bound_copy_merges_and_generates(mesh, base):
    model, params, apply = both(base, mesh)
    plain = fz.unshard(params)
    ours, theirs = apply.bind(plain).merge_and_unload(), model.merge_and_unload()
    assert_equal(ours.state_dict(), theirs.state_dict())
    assert_equal(plain, fz.unshard(params))

    def generate(params, ids):
        return apply.eval().bind(params).generate(input_ids=ids, max_new_tokens=3, min_new_tokens=3)

    assert_equal(fz.evaluate(generate)(params, TOKENS), generate(plain, TOKENS))


def test_torch_func_equals_that_of_the_dequantised_layer():
    layer = bnb.nn.Linear4bit(64, 6, quant_type="nf4").to("cpu")
    params, apply = fz.functional(layer)
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    x, bias = torch.randn(3, 64), torch.randn(3, 6)

    def results(f):
        loss = lambda x, bias: f(x, bias).sin().sum()  # noqa: E731
        return [
            torch.func.vmap(torch.func.grad(loss, (0, 1)))(x, bias),
            torch.func.jvp(f, (x, bias[0]), (x.flip(0), bias[1])),
            torch.func.hessian(loss)(x[0], bias[0]),
            torch.func.jacrev(torch.func.grad(loss))(x[0], bias[0]),
        ]

    ours = results(lambda x, bias: apply(params | {"bias": bias}, x))
    torch.testing.assert_close(ours, results(lambda x, bias: x @ weight.T + bias))
    assert type(layer) is bnb.nn.Linear4bit and list(dict(layer.named_parameters())) == ["weight", "bias"]


@pytest.mark.long
def test_the_transforms_equal_those_of_the_dequantised_model(mesh):
    linear = torch.nn.Linear
    quantised = torch.nn.Sequential(linear(4, 64), bnb.nn.Linear4bit(64, 6).to("cpu"), torch.nn.Tanh(), linear(6, 1))
    dense = torch.nn.Sequential(quantised[0], linear(64, 6), *quantised[2:])
    weight = bnb.functional.dequantize_4bit(quantised[1].weight.data, quantised[1].weight.quant_state)
    dense[1].weight, dense[1].bias = torch.nn.Parameter(weight, False), quantised[1].bias
    x = torch.randn(6, 4)

    def results(model):
        params, apply = fz.functional(model, mesh)
        loss = lambda params, x: apply(params, x).square().mean()  # noqa: E731
        _, grads = fz.value_and_grad(loss)(params, x)
        found = grads, fz.hvp(loss)(params, grads, x), fz.per_example_grads(loss)(params, x)
        return fz.jvp(loss)(params, grads, x), [
            {k: v for k, v in fz.unshard(t).items() if v is not None} for t in found
        ]

    torch.testing.assert_close(results(quantised), results(dense))


def test_a_bound_copy_changes_no_params():
    params, apply = fz.functional(bnb.nn.Linear4bit(64, 32, compute_dtype=BF16).requires_grad_(False).to("cpu"))
    before, x = copy.deepcopy(params), torch.randn(2, 64)
    assert_equal(apply.eval().bind(params)(x), apply(params, x))
    assert_equal(params, before)


def test_tied_layers_stay_tied_and_later_hooks_take_effect():
    model = torch.nn.Sequential(*(bnb.nn.Linear4bit(8, 8, bias=False) for _ in range(2))).to("cpu")
    model[1].weight = model[0].weight
    params, apply = fz.functional(model)
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    assert list(params) == ["0.weight", "0.fp4_scales"]
    assert_equal(apply(params, x := torch.randn(2, 8)), model(x))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.long
def test_a_step_gathers_packed_layers_and_keeps_none_for_backward(tmp_path, checkpoint):
    mesh, layers = shared_mesh(data=3), 6
    base = save_base(tmp_path, hidden_size=192, intermediate_size=384, num_hidden_layers=layers)
    adapt = lora({"use_gradient_checkpointing": checkpoint})
    params, apply = fz.from_pretrained(CAUSAL, base, mesh, adapt=adapt, quantization_config=four_bits())
    size = lambda part: sum(x.numel() * x.dtype.itemsize for name, x in params.items() if part in name)  # noqa: E731
    weights = 4 * 192 * 192 + 3 * 192 * 384  # of a layer
    assert weights / 2 < size("base_layer") / layers < 0.54 * weights

    def watched_loss(model, ids):
        def dequantize(*args, real=bnb.functional.dequantize_4bit):
            rank.note("dequantised", weight := real(*args))
            return weight

        loss, rank = loss_of(model, ids), current_rank()
        saved = [slot.data for slot in torch_private.saved_tensors(nodes_since(0, [loss.grad_fn]))]
        assert max(x.numel() for x in saved if isinstance(x, torch.Tensor)) < 192 * 192 / 2  # the fewest codes
        rank.cleanup.enter_context(mock.patch.object(bnb.functional, "dequantize_4bit", dequantize))
        return loss

    trainer = trainer_of(apply, mesh, watched_loss)
    state = trainer.init(params)
    peaks = peaks_of(lambda: trainer.step(state, TOKENS), mesh)
    trainer = trainer_of(apply, mesh)
    trainer.step(state, TOKENS)  # the first step checks the loss
    with fz.trace(mesh) as trace:
        trainer.step(state, TOKENS)
    print(f"a layer has {size('layers.0.')} bytes of {size('')}; held {peaks}; sent {trace.bytes_sent}")
    # Each rank sends its third to two others: for forward, for backward, and for the adapters' gradients.
    assert 2 / 3 * size("") < trace.bytes_sent < 2 / 3 * (2 * size("") + size("lora_")) * 1.05
    assert size("layers.0.") <= peaks["gathered"] < 3 * size("layers.0.")
    assert peaks["dequantised"] == 4 * 192 * 384


@pytest.mark.long
@pytest.mark.parametrize("way", ["config", "stored"])
def test_no_process_holds_the_whole_base_while_loading(tmp_path, way):
    def load(folder):
        options = {"quantization_config": four_bits()} if way == "config" else {}
        return fz.from_pretrained(CAUSAL, folder, mesh, adapt=lora({}), dtype=BF16, **options)

    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 32}
    folders = save_base(tmp_path / "tiny"), save_base(tmp_path / "base", **sizes)
    if way == "stored":
        for folder in folders:
            plain_model(folder, dtype=BF16, quantization_config=four_bits()).save_pretrained(folder)
    with fz.Mesh(data=4, device="cpu") as mesh:
        load(folders[0])  # so that the imports are not counted
        loaded = []
        program, *ranks = peak_growth(mesh, lambda: loaded.extend(load(folders[1])))
        whole = sum(x.numel() * x.dtype.itemsize for x in loaded[0].values())
    print(f"of {whole >> 20} MiB, the program held {program >> 20} and a rank at most {max(ranks) >> 20}")
    assert program < 0.2 * whole and max(ranks) < 0.7 * whole


@pytest.mark.parametrize("quant_type, is_nested, storage", [("nf4", True, torch.uint8), ("fp4", False, torch.float32)])
def test_a_large_weight_is_quantised_in_pieces_to_the_same_bytes(quant_type, is_nested, storage):
    weight, real = torch.randn(373, 401).T, bnb.functional.quantize_4bit
    codes, state = real(
        weight.to(BF16).contiguous(), quant_type=quant_type, compress_statistics=is_nested, quant_storage=storage
    )
    described = packing.Packing.of(state, storage)
    with mock.patch.object(packing, "quantize_4bit", side_effect=real) as quantise:
        assert_equal(described.quantise(weight, torch.device("cpu")), described.pack(codes, state))
    assert quantise.call_count > 2


@pytest.mark.long
@pytest.mark.parametrize("prepare", [None, {}], ids=["plain", "prepared"])
def test_with_remat_a_chunked_loss_and_a_plan(mesh, base, prepare):
    model, params, apply = both(base, mesh, lora(prepare))
    loss, expected = plain_results(model, mesh.size)
    trainer, batch = fz.zero(fz.causal_lm_loss(apply), fz.optim.sgd(), mesh, remat=True), {"input_ids": TOKENS}
    batch["labels"] = TOKENS
    frozen = sum(x.numel() * x.dtype.itemsize for name, x in params.items() if name not in expected)
    planned = trainer.plan(params, batch).bytes_by_kind["frozen leaves and buffers"]
    assert planned == pytest.approx(frozen / mesh.size, rel=0.1)
    _, metrics, grads = trainer.gradients(trainer.init(params), batch)
    torch.testing.assert_close(metrics.loss, loss, rtol=0, atol=1e-5)
    torch.testing.assert_close({name: x for name, x in fz.unshard(grads).items() if x is not None}, expected)


@pytest.mark.long
def test_adapt_reads_no_weight_to_add_lora_or_to_prepare_the_model(mesh, base, monkeypatch):
    monkeypatch.setattr(Store, "fetch", lambda self, positions: pytest.fail(f"read {list(map(self.name, positions))}"))
    fz.from_pretrained(CAUSAL, base, mesh, adapt=lora({}), dtype=BF16, quantization_config=four_bits())


def test_other_methods_are_refused_by_name_before_they_load(mesh, base):
    configs = {
        "8-bit": hf.BitsAndBytesConfig(load_in_8bit=True),
        "torchao": {"quant_method": "torchao"},
        "gptq": hf.GPTQConfig(4),
        "future": {"quant_method": "future"},
    }
    for name, config in configs.items():
        with pytest.raises(fz.UsageError, match=f"{name}.*load_in_4bit"):
            fz.from_pretrained(CAUSAL, base, mesh, quantization_config=config)
    with pytest.raises(fz.UsageError, match="must name a method"):
        fz.from_pretrained(CAUSAL, base, mesh, quantization_config="nf4")
    for name, config in configs.items():
        stored = hf.AutoConfig.from_pretrained(base)
        stored.quantization_config = config
        stored.save_pretrained(base)
        with pytest.raises(fz.UsageError, match=f"{name}.*load_in_4bit"):
            fz.from_pretrained(CAUSAL, base, mesh)


@pytest.mark.long
def test_torchao_is_refused_on_each_way_in(mesh, base):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    config = hf.TorchAoConfig(Int8WeightOnlyConfig())
    model = plain_model(base, quantization_config=config)
    layer = torch.nn.Linear(8, 8)
    quantize_(layer, Int8WeightOnlyConfig())
    for call in (
        lambda: fz.from_pretrained(CAUSAL, base, mesh, quantization_config=config),
        lambda: fz.from_pretrained(CAUSAL, base, mesh, adapt=lambda m: quantize_(m, Int8WeightOnlyConfig()) or m),
        lambda: fz.functional(model),
        lambda: fz.functional(layer, mesh),
        lambda: fz.shard({"w": layer.weight}, fz.P("data"), mesh),
        lambda: fz.zero(lambda p, x: x, fz.optim.sgd(), mesh).init(dict(layer.named_parameters())),
    ):
        with pytest.raises(fz.UsageError, match="torchao"):
            call()


def test_functional_refuses_layers_that_it_would_get_wrong():
    class Doubled(bnb.nn.Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    replace_parameter_4bit(parametrized := torch.nn.Linear(8, 8), "weight")
    repacked = bnb.nn.Linear4bit(64, 32).to("cpu")
    bnb.functional._convert_weight_packed_for_cpu(repacked.weight.data, repacked.weight.quant_state)
    foreign = torch.nn.Linear(8, 8)
    foreign.is_quantized, foreign.quantization_method = True, "awq"
    for words, module in {
        "8-bit": bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False).to("cpu"),
        "Embedding4bit": bnb.nn.Embedding4bit(8, 64).to("cpu"),
        "Doubled": Doubled(8, 8).to("cpu"),
        "parametrization": parametrized,
        "not been quantised": bnb.nn.Linear4bit(8, 8),
        "inference on the CPU": repacked,
        "awq": foreign,
    }.items():
        with pytest.raises(fz.UsageError, match=words):
            fz.functional(torch.nn.Sequential(module))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Merge lora")
def test_bad_input(mesh, base):
    def load(cls=CAUSAL, skip=None, **options):
        return fz.from_pretrained(cls, base, mesh, quantization_config=four_bits(skip=skip), **options)

    with pytest.raises(fz.UsageError, match=r"(?s)lm_head\.weight.*llm_int8_skip_modules"):
        load(skip=["o_proj"])
    with pytest.raises(fz.UsageError, match=r"(?s)score\.weight.*llm_int8_skip_modules"):
        load(hf.AutoModelForSequenceClassification, skip=["o_proj"])
    assert load(hf.AutoModelForSequenceClassification)[0]["score.weight"].dtype == torch.float32
    with pytest.raises(fz.UsageError, match="cannot be replaced"):
        load(adapt=lambda model: lora()(model).merge_and_unload())
    with pytest.raises(fz.CheckpointError, match=r"gate_proj\.weight is stored as \[74, 40\]"):
        load(intermediate_size=80)

    plain_model(base, quantization_config=four_bits()).save_pretrained(base)
    tensors = {key: x.clone() for key, x in load_file(base / "model.safetensors").items()}
    key = "model.layers.1.mlp.up_proj.weight"
    without_scales = {name: x for name, x in tensors.items() if not name.startswith(f"{key}.")}
    for damaged in (tensors | {f"{key}.absmax": tensors[f"{key}.absmax"][1:]}, without_scales):
        save_file(damaged, base / "model.safetensors")
        with pytest.raises(fz.CheckpointError, match=key):
            fz.from_pretrained(CAUSAL, base, mesh)


@pytest.mark.long
def test_importing_fzero_imports_neither_library():
    program = "import fzero, sys, torch; fzero.functional(torch.nn.Linear(2, 2)); print(sorted(sys.modules))"
    modules = output_of(python("-c", program))
    assert "fzero.nn.quantised.layers" in modules and "bitsandbytes" not in modules and "'torchao" not in modules

"""`from_deepspeed`, without DeepSpeed. test_against_deepspeed.py runs the real one."""

import math
import os
from pathlib import Path

import pytest
import torch

import fzero as fz
from fzero.interop.deepspeed.keys import KEYS, Fate
from fzero.interop.deepspeed.reading import read_config
from tests.support import models
from tests.support.checks import assert_close
from tests.support.meshes import shared_mesh

AUTO = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_grad_norm": 0.5,
    "learning_rate": 0.02,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "warmup_steps": 0.2,
    "max_steps": 20,
    "bf16": True,
    "fp16": False,
}
ALL_AUTO = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}


@pytest.fixture
def mesh():
    return shared_mesh(data=2)


def path_of(optimizer, steps=8):
    """Where an optimizer takes a weight that has a gradient of changing size."""
    weight = torch.ones(2)
    state, path = optimizer.init(weight), []
    for step in range(steps):
        update, state = optimizer.update(weight * (step - 2.5), state, weight)
        path.append(weight := weight + update)
    return torch.stack(path)


def rates(scheduler, mesh, steps, lr=1.0):
    config = {"optimizer": {"type": "SGD", "params": {"lr": lr}}, "scheduler": scheduler}
    optimizer, one, found = fz.from_deepspeed(config, mesh)["optimizer"], torch.ones(()), []
    state = optimizer.init(one)
    for _ in range(steps):
        update, state = optimizer.update(one, state, one)
        found.append(-update.item())
    return found


def row_of(arguments, key):
    return " ".join(next(line for line in str(arguments).splitlines() if line.startswith(f"{key} ")).split())


def test_defaults_are_deepspeeds(mesh):
    arguments = fz.from_deepspeed({"train_batch_size": 4}, mesh)
    off = dict.fromkeys(["precision", "offload", "quantize"]) | {"hpz": False}
    assert arguments == {"stage": 0, "microbatches": 1, "clip_norm": 1.0} | off
    assert "default: 1.0 honoured" in row_of(arguments, "gradient_clipping") and "no optimizer" in repr(arguments)
    assert "<table>" in arguments._repr_html_()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *(((24, 4, 3), (24, 3)), ((24, 4, None), (24, 3)), ((24, None, 3), (24, 3)), ((None, 4, 3), (24, 3))),
        *(((24, None, None), (24, 1)), ((None, 4, None), (8, 1)), ((None, None, 3), (None, 3))),
        *(((24, 5, None), None), ((24, 4, 2), None), ((24, None, 5), None), ((3, None, None), None)),
    ],
)
def test_any_two_batch_sizes_give_the_third(mesh, given, expected):
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = {name: value for name, value in zip(names, given, strict=True) if value}
    if expected is None:
        with pytest.raises(fz.UsageError, match=r"train_batch_size is \d+, which is not .* x 2 ranks"):
            fz.from_deepspeed(config, mesh)
    else:
        arguments = fz.from_deepspeed(config, mesh)
        assert (arguments.batch_size, arguments["microbatches"]) == expected


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {"weight_decay": 0.3}, fz.optim.adamw(weight_decay=0.3)),
        ("adam", {"weight_decay": 0.3, "adam_w_mode": False}, fz.optim.adam(weight_decay=0.3)),
        ("AdamW", {"weight_decay": 0.3, "adam_w_mode": False}, fz.optim.adamw(weight_decay=0.3)),
        ("AdamW", {"lr": "2e-1", "betas": [0.5, 0.6], "eps": 0.1}, fz.optim.adamw(0.2, (0.5, 0.6), 0.1, 0)),
        ("AdamW", {"torch_adam": True}, fz.optim.adamw(weight_decay=0.01)),
        ("Lion", {}, fz.optim.lion(1e-3, (0.9, 0.999))),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, fz.optim.sgd(0.1, 0.9, nesterov=True)),
    ],
    ids=lambda value: "" if isinstance(value, fz.optim.Transform) else str(value),
)
def test_optimizers(mesh, kind, params, expected):
    arguments = fz.from_deepspeed({"optimizer": {"type": kind, "params": params}}, mesh)
    assert_close(path_of(arguments["optimizer"]), path_of(expected))


LINEAR = {"warmup_num_steps": 4, "warmup_type": "linear"}


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", LINEAR, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_max_lr": 2}, [0, 0, 1, math.log2(3), 2, 2]),
        ("WarmupDecayLR", LINEAR | {"total_num_steps": 6}, [x / 1000 for x in (0, 0, 0.25, 0.5, 0.75, 1, 0.5, 0, 0)]),
        ("WarmupCosineLR", LINEAR | {"total_num_steps": 6, "cos_min_ratio": 0.2}, [0, 0, 0.25, 0.5, 0.75, 0.6, 0.2]),
    ],
)
def test_schedules(mesh, kind, params, expected):
    assert rates({"type": kind, "params": params}, mesh, len(expected)) == pytest.approx(expected)


def test_precision(mesh):
    def precision(**config):
        return fz.from_deepspeed(config, mesh)["precision"]

    def facts(x):
        return x.compute, x.grads, x.loss_scale, x.growth_interval, x.min_loss_scale, x.hysteresis

    assert facts(precision(bfloat16={"enabled": True}))[:2] == (torch.bfloat16, torch.bfloat16)
    assert precision(bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"}).grads == torch.float32
    assert facts(precision(fp16={"enabled": "true"})) == (torch.float16, torch.float16, 2**16, 1000, 1, 2)
    assert facts(precision(fp16={"enabled": True, "loss_scale": 128}))[2:4] == (128, None)
    assert precision(fp16={"enabled": False, "loss_scale": 128}) is None
    assert precision(amp={"enabled": "auto", "opt_level": "auto"}, data_types={"param_dtype": "fp32"}) is None
    narrow = fz.from_deepspeed({"communication_data_type": "bf16"}, mesh)
    assert row_of(narrow, "communication_data_type").endswith("no effect gradients are accumulated and sent in fp32")


def test_modules_kept_in_fp32_need_not_all_exist(mesh):
    config = {"bf16": {"enabled": True}, "data_types": {"keep_in_fp32_modules": ["norm", "router"]}}
    loss_fn = lambda params, x: x.sum() * params["a.norm.w"].itemsize + params["w"].itemsize  # noqa: E731
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **fz.from_deepspeed(config, mesh))
    state = trainer.init({"a.norm.w": torch.ones(2).float(), "w": torch.ones(2).float()})
    with pytest.warns(fz.TrainingWarning):
        assert trainer.step(state, torch.full([2], 10.0))[1].loss == 42


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, torch.bfloat16),
        ({"fp16": {"enabled": "auto"}}, torch.bfloat16),
        ({"fp16": {"enabled": True}}, torch.float16),
        ({"bf16": {"enabled": False}}, None),
    ],
    ids=str,
)
def test_the_trainers_precision_applies_where_the_config_is_silent(mesh, config, expected):
    arguments = fz.from_deepspeed(config | {"train_batch_size": 4}, mesh, auto={"bf16": True})
    assert (arguments["precision"] and arguments["precision"].compute) == expected
    assert ("auto: true" if expected == torch.bfloat16 else "auto= has true") in row_of(arguments, "bf16.enabled")


def test_the_table_says_where_the_config_overrules_auto(mesh):
    config = {"optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.8, 0.95]}}, "grad_clip": 2}
    arguments = fz.from_deepspeed(config, mesh, auto=AUTO)
    assert "auto= has 0.02, which is not used" in row_of(arguments, "optimizer.params.lr")
    assert "auto= has 3, which is not used" in row_of(arguments, "gradient_accumulation_steps")
    unclipped = fz.from_deepspeed(config, mesh, auto={"max_grad_norm": 0})
    assert "auto= has 0.0, which is not used" in row_of(unclipped, "gradient_clipping")
    assert "auto=" not in row_of(arguments, "optimizer.params.betas")
    assert "Did you mean gradient_clipping?" in row_of(arguments, "grad_clip")
    assert_close(path_of(arguments["optimizer"]), path_of(fz.optim.adamw(0.5, (0.8, 0.95), weight_decay=0)))


def test_offload_and_zero_plus_plus(tmp_path):
    def imported(mesh, **zero):
        return fz.from_deepspeed({"zero_optimization": {"stage": 3} | zero}, mesh)

    flat, hosts = shared_mesh(data=2), shared_mesh(replica=2, data=2)
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    assert imported(flat, offload_param=nvme, cpu_offload=True)["offload"] == fz.Offload("cpu", tmp_path)
    assert imported(flat, offload_optimizer=nvme | {"device": "none"})["offload"] is None
    both = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    assert imported(flat, **both)["quantize"] == fz.Quantize("int8", "int4")
    assert imported(flat, **both, stage=2)["quantize"] is None
    assert imported(hosts, zero_hpz_partition_size=2)["hpz"]
    elsewhere = imported(flat, zero_hpz_partition_size=8)
    assert not elsewhere["hpz"] and "no effect" in row_of(elsewhere, "zero_optimization.zero_hpz_partition_size")


@pytest.mark.parametrize("as_arguments", [False, True])
def test_auto_is_filled_as_the_trainer_fills_it(mesh, tmp_path, as_arguments):
    from transformers import TrainingArguments

    auto = TrainingArguments(tmp_path, use_cpu=True, **AUTO) if as_arguments else AUTO
    arguments = fz.from_deepspeed(ALL_AUTO, mesh, auto=auto)
    assert (arguments.batch_size, arguments["microbatches"], arguments["clip_norm"]) == (12, 3, 0.5)
    assert arguments["precision"].compute == torch.bfloat16

    def rate(count):
        return 0.02 * (math.log(max(count, 1), 4) if count <= 4 else (21 - count) / 16)

    assert_close(path_of(arguments["optimizer"]), path_of(fz.optim.adamw(rate, (0.8, 0.95), 1e-4, 0.1)))


def test_one_error_lists_every_open_auto_that_changes_the_result(mesh):
    with pytest.raises(fz.UsageError) as caught:
        fz.from_deepspeed(ALL_AUTO, mesh, auto={"learning_rate": 0.1, "bf16": True})
    assert {line.split()[0] for line in str(caught.value).splitlines()[1:-1]} == {
        *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
        *("optimizer.params.betas", "optimizer.params.eps", "optimizer.params.weight_decay"),
        *("scheduler.params.warmup_num_steps", "scheduler.params.total_num_steps"),
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping is not a key .* Did you mean gradient_clipping?"),
        ({"zero_optimisation": {"stage": 3}}, "Did you mean zero_optimization?"),
        ({"zero_optimization": {"stge": 3}}, "Did you mean zero_optimization.stage?"),
        ({"stage": 3}, "Did you mean zero_optimization.stage?"),
        ({"zero_optimization": {"stage": 4}}, "stage must be a whole number from 0 to 3, not 4"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow .* not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "nvme_path is missing"),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {"device": "cpu"}}}, "the same setting"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": True, "consecutive_hysteresis": True}}, "consecutive_hysteresis .* not supported"),
        ({"data_types": {"param_dtype": "bf16"}}, "param_dtype must be fp32"),
        ({"amp": {"enabled": True}}, "no Apex AMP"),
        ({"deepspeed_config": {"train_batch_size": 4}}, "deepspeed_config is not a key .* nor is any other"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "params.nesterov needs a momentum"),
        ({"fp16": True}, "fp16 must be a block"),
        ({"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam, which is not supported"),
        ({"optimizer": {"type": "Adam", "params": {"momentum": 0.9}}}, "momentum is not a parameter of Adam"),
        ({"optimizer": {"type": "Adam", "params": {"lr": -1}}}, "lr must be a number of at least 0"),
        ({"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps is missing"),
        ({"scheduler": {"type": "WarmupLR"}}, "needs an optimizer block"),
        ([1], "must be the path of a DeepSpeed config or a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(mesh, config, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.from_deepspeed(config, mesh)


@pytest.mark.parametrize("value", [True, 0, 7, "x", "auto", None, [1], {"a": 1}], ids=repr)
def test_no_key_is_dropped_in_silence_whatever_its_value(mesh, value):
    for name in [*KEYS, "a_tools_own"]:
        config = block = {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}}
        *parents, field = name.split(".")
        for parent in parents:
            block = block.setdefault(parent, {})
        block[field] = value
        try:
            told = repr(fz.from_deepspeed(config, mesh))
            assert name not in KEYS or KEYS[name].fate is not Fate.REFUSED or "no effect" in row_of(told, name)
        except fz.UsageError as error:
            told = str(error)
        assert name in told or (name, value) == ("optimizer.type", None)  # which is the scheduler's problem


WRITTEN = """\ufeff// by hand
{
    "train_batch_size": 8e0,  # a comment
    /* and another */
    "gradient_clipping": .5,
    "bfloat16": {"enabled": True,
    },
    "zero_optimization": {"stage": "2", "cpu_offload": true, "reduce_bucket_size": 5e8,},
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=repr)
def test_a_file_as_people_write_it(mesh, tmp_path, encoding, newline):
    (tmp_path / "config.json").write_text(WRITTEN, encoding, newline=newline)
    arguments = fz.from_deepspeed(tmp_path / "config.json", mesh)
    assert (arguments.batch_size, arguments["clip_norm"], arguments["stage"]) == (8, 0.5, 2)
    assert (arguments["precision"].compute, arguments["offload"]) == (torch.bfloat16, fz.Offload("cpu"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read: No such file"),
        ("", "has no keys"),
        ('{"a": 1,\n"a": 2}', "has 'a' twice"),
        ('{"train_batch_size": 8,\n"fp16": {', "ends before its last bracket"),
        ('{"a": 1 /*', "ends inside a comment"),
        ('{"a": True, "train_batch_size": 8\n}', "gives a the rest of its line"),
        ('{"a": 1e999}', "too large"),
        ('{"a":' * 17 + "1" + "}" * 17, "deeper than the limit, 16"),
        ("[" * 60000, "deeper than the limit, 16"),
        (" " * 2**24, "larger than the limit, 64 KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_files_that_are_refused(mesh, tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(fz.UsageError, match=message):
        fz.from_deepspeed(tmp_path / "config.json", mesh)


def test_an_imported_config_trains(mesh):
    config = ALL_AUTO | {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    assert_trains(fz.from_deepspeed(config, mesh, auto=AUTO), mesh)


def assert_trains(arguments, mesh):
    def loss_fn(params, batch):
        return models.mse(params, {name: x.to(params["w0"].dtype) for name, x in batch.items()}).float()

    trainer = fz.zero(loss_fn, mesh=mesh, **{"optimizer": fz.optim.adamw()} | arguments)
    state, batch = trainer.init({name: x.float() for name, x in models.mlp().items()}), models.regression(8)
    before = fz.unshard(state.params)
    for _ in range(25):  # fp16 may first have to find its scale
        state, metrics = trainer.step(state, batch)
        if state.step == 3:
            break
    assert state.step == 3 and math.isfinite(metrics.loss)
    assert not torch.equal(fz.unshard(state.params)["b1"], before["b1"])


@pytest.mark.skipif("FZERO_DEEPSPEED_CONFIGS" not in os.environ, reason="it names a folder of other projects' configs")
@pytest.mark.parametrize("file", sorted(Path(os.environ.get("FZERO_DEEPSPEED_CONFIGS", os.devnull)).glob("*.json")))
def test_a_real_config_trains_or_is_refused_by_name(tmp_path, file):
    mesh = shared_mesh(data=1 if read_config(file)[1].get("train_batch_size") == 1 else 2)
    try:
        arguments = fz.from_deepspeed(file, mesh, auto=AUTO)
    except fz.UsageError as error:
        for line in str(error).splitlines()[1:-1]:
            assert line.split()[0] in KEYS and ("which is not supported" in line or "${" in line)
        return
    if (offload := arguments["offload"]) is not None:  # and not into the folders of its author's machine
        arguments["offload"] = fz.Offload(*(tmp_path if isinstance(x, Path) else x for x in vars(offload).values()))
    assert_trains(arguments, mesh)

"""The same config under real DeepSpeed and under fzero."""

import re

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.interop.deepspeed.keys import ALIASES, BLOCKS, KEYS, OLD_FLAGS
from tests.interop import deepspeed_runs as runs
from tests.support.meshes import shared_mesh
from tests.support.processes import ROOT, output_of, python

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]  # DeepSpeed first compiles its optimizers

STEPS, RANKS, ACCUMULATION = 20, 2, 2


def config_of(stage, optimizer, params, scheduler=None, **rest):
    config = {"train_batch_size": 12, "gradient_accumulation_steps": ACCUMULATION} | rest
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}, "zero_allow_untested_optimizer": True}
    config["optimizer"] = {"type": optimizer, "params": params}
    return config | ({} if scheduler is None else {"scheduler": {"type": scheduler[0], "params": scheduler[1]}})


ADAM = {"lr": 0.03, "eps": 1e-4, "weight_decay": 0.1}
WARMUP = {"warmup_num_steps": 5, "total_num_steps": 17}
DECAY = "WarmupDecayLR", WARMUP | {"warmup_min_lr": 0.002, "warmup_max_lr": 0.05}
CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.05, "cycle_first_step_size": 5, "cycle_second_step_size": 8}
CYCLE |= {"decay_step_size": 2, "decay_lr_rate": 0.3, "decay_mom_rate": 0.01}
RANGE = {"lr_range_test_min_lr": 0.01, "lr_range_test_step_size": 3, "lr_range_test_staircase": True}
CONFIGS = {
    **{f"stage {n}": config_of(n, "Adam", ADAM, DECAY, gradient_clipping=0.3) for n in (1, 2, 3)},
    **{f"stage {n}, SGD": config_of(n, "SGD", {"lr": 0.3, "momentum": 0.5}) for n in (1, 2, 3)},
    "defaults": config_of(2, "AdamW", {}, ("WarmupLR", {"warmup_num_steps": 8})),
    "coupled": config_of(1, "Adam", ADAM | {"adam_w_mode": False, "torch_adam": True}, gradient_clipping=0),
    "torch's decay": config_of(3, "AdamW", {"lr": 0.1, "eps": 1e-4, "torch_adam": True}),
    "cosine": config_of(3, "AdamW", ADAM, ("WarmupCosineLR", WARMUP | {"warmup_min_ratio": 0.1})),
    "linear": config_of(2, "AdamW", ADAM, ("WarmupLR", {"warmup_num_steps": 8, "warmup_type": "linear"})),
    "cycle": config_of(1, "AdamW", ADAM | {"torch_adam": True}, ("OneCycle", CYCLE)),
    "range": config_of(2, "AdamW", ADAM, ("LRRangeTest", RANGE)),
    "bf16": config_of(3, "AdamW", ADAM, DECAY, bf16={"enabled": True}),
    "fp16": config_of(
        2, "AdamW", ADAM | {"torch_adam": True}, DECAY, fp16={"enabled": True, "initial_scale_power": 10}
    ),
}
CONFIGS["Lion"] = config_of(2, "Lion", {})
CONFIGS["Lion"]["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}  # its other form needs a GPU
TOLERANCES = {"bf16": 2e-2, "fp16": 3e-3}


def boost(name, step):
    """Overflows beyond doubt: one at the margin depends on the order of the sums."""
    return 1e9 if name == "fp16" and step in (2, 3, 7) else 1


def follow_deepspeed(deepspeed):
    found = {}
    for name, config in CONFIGS.items():
        module = runs.model(seed=1)
        trained = [p for p in module.parameters() if p.requires_grad]
        engine, history = deepspeed.initialize(model=module, model_parameters=trained, config=config)[0], []
        for step in range(STEPS):
            rate, total = engine.get_lr()[0], torch.zeros(())
            for piece in runs.batch(step).chunk(RANKS)[dist.get_rank()].chunk(ACCUMULATION):
                engine.backward(loss := engine(piece) * boost(name, step))
                engine.step()
                total += loss.detach() / RANKS / ACCUMULATION
            dist.all_reduce(total)
            scale = engine.optimizer.cur_scale if name == "fp16" else None
            history.append((total.item(), rate, step + 1 - engine.skipped_steps, scale))
        found[name] = history
    return found


@pytest.fixture(scope="module")
def histories():
    from tests.interop import test_against_deepspeed  # under the name by which the ranks import it

    return runs.with_deepspeed(test_against_deepspeed.follow_deepspeed, RANKS)


def rates_of(config, mesh):
    """Plain SGD moves by the rate."""
    probe = config | {"optimizer": {"type": "SGD", "params": {"lr": config["optimizer"]["params"].get("lr", 1e-3)}}}
    optimizer, one = fz.from_deepspeed(probe, mesh)["optimizer"], torch.ones(())
    state = optimizer.init(one)
    for _ in range(STEPS):
        update, state = optimizer.update(one, state, one)
        yield -update.item()


@pytest.mark.parametrize("name", CONFIGS)
def test_twenty_steps_follow_deepspeeds(histories, name):
    mesh = shared_mesh(data=RANKS)
    rates = list(rates_of(CONFIGS[name], mesh))
    torch.set_default_dtype(torch.float32)
    params, apply = fz.functional(runs.model(seed=1))
    trainer = fz.zero(lambda p, x, factor: apply(p, x) * factor, mesh=mesh, **fz.from_deepspeed(CONFIGS[name], mesh))
    state, errors = trainer.init(params), []
    for step, (loss, rate, updates, scale) in enumerate(histories[name]):
        assert rates[state.step] == pytest.approx(rate, rel=1e-12)
        state, metrics = trainer.step(state, runs.batch(step), boost(name, step))
        assert (state.step, state.loss_scale and state.loss_scale.scale) == (updates, scale)
        errors.append(abs(metrics.loss / loss - 1))
    print(f"{name}: {state.step} updates, and losses within {max(errors):.1e}")
    assert max(errors) < TOLERANCES.get(name, 1e-5) and state.step > 10


def fields_of_deepspeed(deepspeed):
    from deepspeed.runtime import precision_config
    from deepspeed.runtime.zero import config, offload_config

    models = {
        "zero_optimization": config.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
    }
    return [f"{block}.{x.alias or name}" for block, model in models.items() for name, x in model.model_fields.items()]


def test_every_key_of_deepspeeds_typed_blocks_is_known():
    from tests.interop import test_against_deepspeed

    fields = runs.with_deepspeed(test_against_deepspeed.fields_of_deepspeed, 1)
    assert len(fields) > 50 and set(fields) - {*KEYS, *BLOCKS, *ALIASES, *OLD_FLAGS} == set()


def test_the_manuals_twin_scripts_print_the_same_losses(tmp_path):
    page = (ROOT / "docs/from-deepspeed.md").read_text()
    config, theirs, ours, loading = re.findall(r"```(?:json|python)\n(.*?)```", page, re.DOTALL)
    check = "torch.testing.assert_close(fz.unshard(state.params), fz.load('fzero_run').params, rtol=0, atol=1e-4)"
    (tmp_path / "ds_config.json").write_text(config)
    losses = []
    for script in theirs, ours + loading + check:
        (tmp_path / "train.py").write_text(script)
        output = output_of(python("train.py", ranks=2, cwd=tmp_path, env=runs.ENVIRON))
        losses.append([float(loss) for loss in re.findall(r"^loss (\S+)", output, re.MULTILINE)])
    assert len(losses[0]) == 20 and losses[1] == pytest.approx(losses[0], rel=1e-4)

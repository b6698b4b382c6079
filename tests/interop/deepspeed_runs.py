"""Checkpoints that real DeepSpeed writes, each with DeepSpeed's own account of what is in it and how it goes on.

`python -m tests.interop.deepspeed_runs` rewrites the committed ones.
"""

import contextlib
import functools
import json
import logging
import os
import shutil
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support.launcher import launch

COMMITTED = Path(__file__).with_name("deepspeed_checkpoints")
LR, EPS, DECAY, MOMENTUM, WARMUP = 0.05, 1e-4, 0.1, 0.9, 12
STEPS_AFTER = 4
ENVIRON = {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "0"}
ENVIRON["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # it builds with ninja
DTYPES = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _cpu_lion(groups, lr):
    from deepspeed.ops.lion import DeepSpeedCPULion

    return DeepSpeedCPULion(groups, lr, (0.9, 0.99))


OPTIMIZERS = {
    "lion": (_cpu_lion, ("exp_avg",)),
    "adamw": (functools.partial(torch.optim.AdamW, eps=EPS), ("exp_avg", "exp_avg_sq")),
    "sgd": (functools.partial(torch.optim.SGD, momentum=MOMENTUM), ("momentum_buffer",)),
}


class Run(NamedTuple):
    stage: int
    precision: str | None = None
    zero: dict = {}  # noqa: RUF012
    config: dict = {}  # noqa: RUF012
    optimizer: str = "adamw"
    steps: int = 7
    save: dict = {}  # noqa: RUF012


COMMITTED_RUNS = {
    "stage1_fp32": Run(1, zero={"parameter_alignment": True}),
    "stage2_bf16": Run(2, "bf16"),
    "stage3_fp16": Run(3, "fp16", zero={"sub_group_size": 12}),
}


class Model(nn.Module):
    """Odd sizes, a tie, a 0-dim weight, a frozen layer, and buffers, of which one is not contiguous."""

    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(7, 3), nn.Linear(3, 5), nn.Linear(5, 3)
        self.frozen, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 7, bias=False)
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.tensor(0.7))
        self.mix, self.order = nn.Buffer(torch.randn(5, 5).T / 2), nn.Buffer(torch.randperm(7))

    def forward(self, tokens):
        hidden = torch.tanh(self.up(self.frozen(self.embed(tokens))))
        hidden = self.down(hidden @ self.mix.to(hidden.dtype))
        return F.cross_entropy((self.head(hidden) * self.gain).float(), self.order[tokens])


def model(seed):
    torch.manual_seed(seed)
    return Model().float()


def batch(step):
    return torch.randint(7, (12,), generator=torch.Generator().manual_seed(step))


def rate(updates):
    """That of the runs' WarmupLR, which counts from -1."""
    return LR * min(max(updates - 1, 0) / WARMUP, 1)


def with_deepspeed(job, ranks):
    """What `job(deepspeed)` returns on the first of `ranks` processes."""
    environs = [ENVIRON | {"LOCAL_RANK": rank} for rank in range(ranks)]
    outcomes = launch(functools.partial(_with_deepspeed, job), ranks, environs=environs, patience=1500)
    assert all(isinstance(outcome, list) for outcome in outcomes), "\n".join(map(str, outcomes))
    return outcomes[0][0]


def _with_deepspeed(job, rank):
    torch.set_default_dtype(torch.float32)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for fast kernels, and slow ones will do
        try:
            result = job(deepspeed)
        except Exception:
            return traceback.format_exc()
    dist.destroy_process_group()
    return [result]


def write(runs, folder, ranks):
    """Each run's checkpoint goes in a folder of its name, with `expected.json`."""
    with_deepspeed(functools.partial(_write, runs, folder), ranks)


def _write(runs, folder, deepspeed):
    for name, run in runs.items():
        expected = _train(deepspeed, run, folder / name)
        if dist.get_rank() == 0:
            for script in (folder / name).glob("*.py"):
                script.unlink()
            (folder / name / "expected.json").write_text(json.dumps(expected) + "\n")


def _config(run):
    warm_up = {"warmup_max_lr": LR, "warmup_num_steps": WARMUP, "warmup_type": "linear"}
    config = {"train_batch_size": 12, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    config["scheduler"] = {"type": "WarmupLR", "params": warm_up}
    config["zero_optimization"] = {"stage": run.stage, "reduce_bucket_size": 1000} | run.zero
    if run.precision == "bf16":
        config["bf16"] = {"enabled": True}
    if run.precision == "fp16":  # so high that the first steps overflow
        config["fp16"] = {"enabled": True, "initial_scale_power": 18}
    return config | run.config


def _train(deepspeed, run, folder):
    module, ranks, (optimizer, moments) = model(seed=1), dist.get_world_size(), OPTIMIZERS[run.optimizer]
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p in trained.values() if (p.ndim == 2) == decays], "weight_decay": DECAY * decays}
        for decays in (True, False)
    ]
    frozen = {f"frozen.{name}": p.to(DTYPES[run.precision]).tolist() for name, p in module.frozen.named_parameters()}
    engine = deepspeed.initialize(model=module, optimizer=optimizer(groups, LR), config=_config(run))[0]

    def step(number):
        loss = engine(batch(number).chunk(ranks)[dist.get_rank()])
        engine.backward(loss)
        engine.step()
        dist.all_reduce(loss := loss.detach() / ranks)
        return loss.item()

    def whole(read, *key):
        return {name: read(p, *key).detach().float().tolist() for name, p in trained.items()}

    for number in range(run.steps):
        step(number)
    engine.save_checkpoint(folder, **run.save)
    if run.stage == 0:
        return {}
    if run.stage < 3 and run.steps:  # DeepSpeed's accessors otherwise find the first group's moments only
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    utils = deepspeed.utils
    return {
        "params": whole(utils.safe_get_full_fp32_param)
        | frozen
        | {name: x.tolist() for name, x in module.named_buffers()},
        "moments": {key: whole(utils.safe_get_full_optimizer_state, key) for key in moments if run.steps},
        "step": run.steps - engine.skipped_steps,
        "scale": engine.optimizer.cur_scale if run.precision == "fp16" else None,
        "losses": [step(number) for number in range(run.steps, run.steps + STEPS_AFTER)],
        "final": whole(utils.safe_get_full_fp32_param),
    }


if __name__ == "__main__":
    from tests.interop import deepspeed_runs  # under the name by which the ranks import it

    shutil.rmtree(COMMITTED, ignore_errors=True)
    deepspeed_runs.write(deepspeed_runs.COMMITTED_RUNS, COMMITTED, ranks=2)

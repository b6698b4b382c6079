"""`from_deepspeed`, and its reading of a config's batch sizes, precision and ZeRO options."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fzero import rules
from fzero.errors import refuse
from fzero.interop.deepspeed.auto import Auto
from fzero.interop.deepspeed.keys import Fate
from fzero.interop.deepspeed.optimizers import optimizer_from
from fzero.interop.deepspeed.reading import read_config
from fzero.interop.deepspeed.settings import Settings
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import Mesh, grid_of
from fzero.tables import Shown, Table
from fzero.training.axes import REPLICA_AXIS, STATE_AXIS, batch_axes
from fzero.training.offload import Offload
from fzero.training.precision import Precision
from fzero.training.quantize import Quantize

_BATCH_SIZE = "train_batch_size"
_MICROBATCH_SIZE = "train_micro_batch_size_per_gpu"
_MICROBATCHES = "gradient_accumulation_steps"
_HALF_PRECISIONS = "fp16", "bf16"
_ZERO = "zero_optimization."


class ZeroArguments(Shown, dict[str, Any]):
    """Made by `from_deepspeed`: a dict of `zero`'s arguments. It prints as a table of what became of each key."""

    batch_size: int | None
    """The rows of the global batch that a step should get, or None if the config does not say."""
    _report: Table

    def _table(self) -> Table:
        return self._report


def from_deepspeed(
    config: str | os.PathLike[str] | Mapping[str, Any], mesh: Mesh, *, auto: Any = None
) -> ZeroArguments:
    """The arguments with which `zero(loss_fn, mesh=mesh, **arguments)` trains as DeepSpeed does with `config`.

    Each key is honoured, or shown to have no effect when the result is printed, or refused: one error lists all
    that are. If the config has no optimizer, nor has the result, and you pass your own.

    Args:
        config: a dict, or the path of a JSON or Hjson file of at most 64 KiB and 16 levels.
        auto: a transformers `TrainingArguments`, or a mapping with its names. It fills the values that are "auto", and
            turns on fp16 or bf16 if the config is silent. Elsewhere the config wins, and the table says so.

    >>> config = {"train_batch_size": 32, "gradient_accumulation_steps": "auto", "optimizer": {"type": "AdamW"}}
    >>> arguments = fz.from_deepspeed(config, mesh, auto={"gradient_accumulation_steps": 4})
    >>> arguments.batch_size, arguments["microbatches"], arguments["clip_norm"]
    (32, 4, 1.0)
    >>> trainer = fz.zero(lambda w, x: (w - x).square().mean(), mesh=mesh, **arguments)
    """
    grid = grid_of(mesh)
    name, tree = read_config(config)
    settings = Settings(tree, Auto(auto))
    arguments = options_from(settings, grid)
    if (optimizer := optimizer_from(settings)) is not None:
        arguments["optimizer"] = optimizer
    fix = 'Correct or remove each, and give auto= what "auto" needs. docs/from-deepspeed.md lists every key.'
    refuse(f"{name} cannot be used", list(settings.problems.values()), fix)
    entries = sorted(settings.entries.values(), key=lambda entry: (entry.fate is not Fate.HONOURED, entry.spelling))
    rows = [(entry.spelling, entry.shown, entry.fate, entry.note) for entry in entries]
    size = "It sets no batch size." if arguments.batch_size is None else f"A step takes {arguments.batch_size} rows."
    note = size + (" It has no optimizer: pass your own to fz.zero." if optimizer is None else "")
    arguments._report = Table(f"{name}, on {grid}", ("Key", "Value", "Here", ""), rows, "<<<<", note)
    return arguments


def options_from(settings: Settings, grid: Grid) -> ZeroArguments:
    """All of `zero`'s arguments that a config sets, except the optimizer."""
    arguments = ZeroArguments()
    arguments.batch_size, microbatches = _batch(settings, grid.size(batch_axes(grid)))
    arguments.update(
        microbatches=microbatches,
        clip_norm=settings.get("gradient_clipping") or None,
        precision=_precision(settings),
        **_placement(settings, grid),
    )
    return arguments


def _batch(settings: Settings, ranks: int) -> tuple[int | None, int]:
    """The global batch size and the microbatches. Any two of DeepSpeed's three numbers give the third."""
    total, microbatch_size, microbatches = map(settings.get, (_BATCH_SIZE, _MICROBATCH_SIZE, _MICROBATCHES))
    if total is not None and microbatch_size is not None:
        microbatches = microbatches or max(1, total // (microbatch_size * ranks))
        settings.derive(_MICROBATCHES, microbatches)
    elif total is not None and microbatches is not None:
        settings.derive(_MICROBATCH_SIZE, total // (microbatches * ranks))
    microbatches = microbatches or 1
    if total is None and microbatch_size is not None:
        total = microbatch_size * microbatches * ranks
        settings.derive(_BATCH_SIZE, total)
    elif total is None and settings.is_auto(_BATCH_SIZE) and _MICROBATCH_SIZE not in settings.problems:
        settings.refuse(_BATCH_SIZE, f'is "auto", and follows from {_MICROBATCH_SIZE}, which is missing')
    elif total is not None and total != (microbatch_size or total // (microbatches * ranks)) * microbatches * ranks:
        factors = f"{microbatch_size or 'a whole number of'} rows x {microbatches} accumulation steps x {ranks} ranks"
        settings.refuse(_BATCH_SIZE, f"is {total}, which is not {factors}")
    return total, microbatches


def _precision(settings: Settings) -> Precision | None:
    enabled = [name for name in _HALF_PRECISIONS if settings.get(f"{name}.enabled")]
    enabled = enabled or [name for name in _HALF_PRECISIONS if settings.switch_on_from_auto(f"{name}.enabled")]
    if len(enabled) == 2:
        settings.refuse("fp16.enabled", "and bf16.enabled are both true: keep one")
    compute = enabled[0] if enabled else "fp32"
    if settings.get("data_types.param_dtype") not in (None, compute):
        settings.refuse("data_types.param_dtype", f"must be {compute}, which is what fp16 and bf16 say")
    # DeepSpeed has a dtype for accumulating and one for sending, and both default to the model's.
    asked = {name: settings.get(name) or compute for name in ("data_types.grad_accum_dtype", "communication_data_type")}
    grads = compute if set(asked.values()) == {compute} else "fp32"
    for name, dtype in asked.items():
        if dtype != grads:
            settings.ignore(name, "gradients are accumulated and sent in fp32")
    if not enabled:
        return None
    parts = settings.get("data_types.keep_in_fp32_modules")
    kept = functools.partial(_has_a_part, parts) if parts else None  # a glob would have to match something
    if settings.is_auto("data_types.keep_in_fp32_modules"):
        settings.ignore("data_types.keep_in_fp32_modules", "the model's own list is not read; write it out")
    return Precision(compute, grads=grads, keep_fp32=kept, **(_loss_scaling(settings) if compute == "fp16" else {}))


def _has_a_part(parts: list[str], path: str, leaf: Any) -> bool:
    return any(rules.matches(path, f"*{part}*") for part in parts)


def _loss_scaling(settings: Settings) -> dict[str, Any]:
    if fixed := settings.get("fp16.loss_scale"):
        return {"loss_scale": fixed, "growth_interval": None}
    return {
        "loss_scale": 2.0 ** settings.get("fp16.initial_scale_power"),
        "growth_interval": settings.get("fp16.loss_scale_window"),
        "min_loss_scale": settings.get("fp16.min_loss_scale"),
        "hysteresis": settings.get("fp16.hysteresis"),
    }


def _placement(settings: Settings, grid: Grid) -> dict[str, Any]:
    """The arguments `stage`, `offload`, `hpz` and `quantize`, from the `zero_optimization` block."""
    stage = settings.get(_ZERO + "stage")
    locations = (_location(settings, f"{_ZERO}offload_{what}.") for what in ("optimizer", "param"))
    offload = Offload(*locations)
    quantize = Quantize()
    weights, grads = _ZERO + "zero_quantized_weights", _ZERO + "zero_quantized_gradients"
    if stage == 3:
        quantize = Quantize("int8" if settings.get(weights) else None, "int4" if settings.get(grads) else None)
    else:
        for name in weights, grads:
            settings.ignore(name, "DeepSpeed quantises at stage 3 only")
    _is_the_data_axis(settings, grid, _ZERO + "mics_shard_size")
    return {
        "stage": stage,
        "offload": None if offload == Offload() else offload,
        "hpz": _is_the_data_axis(settings, grid, _ZERO + "zero_hpz_partition_size") and REPLICA_AXIS in grid.names,
        "quantize": None if quantize == Quantize() else quantize,
    }


def _location(settings: Settings, block: str) -> str | Path | None:
    if (device := settings.get(block + "device")) == "nvme":
        return Path(str(settings.require(block + "nvme_path", "the device nvme")))
    return None if device == "none" else device


def _is_the_data_axis(settings: Settings, grid: Grid, name: str) -> bool:
    """Whether the mesh's data axis has the group size that key `name` asks for.

    If not, the key is ignored. The groups change no result, so a laptop may do without them.
    """
    size = settings.get(name, None) or 1
    if size <= 1:
        settings.ignore(name, "with this value it changes nothing")
        return False
    fits = STATE_AXIS in grid.names and grid.size([STATE_AXIS]) == size
    if not fits:
        settings.ignore(name, f"the mesh decides the groups; use fz.Mesh(replica=..., data={size})")
    return fits

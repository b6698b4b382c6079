"""What a ZeRO checkpoint holds, and where in its files each tensor lies.

Each group of parameters is one flat vector on each rank, as is each of its moments. At stages 1 and 2 the group's
parameters are laid end to end, and that is cut into equal parts. At stage 3 each parameter is cut, and a rank lays its
own parts end to end.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fzero import torch_private
from fzero.checkpoint.files import TensorInfo
from fzero.errors import CheckpointError, is_out_of_memory
from fzero.interop.deepspeed.checkpoint.folder import MERGE_FIRST, Files, find_files, unsupported
from fzero.interop.deepspeed.checkpoint.pickles import Keys, PartitionedTensor, damaged, unpickled, value_at
from fzero.sharding.layout import Shape
from fzero.sharding.sharded import Mark
from fzero.training.precision import LossScale

_ZERO = "optimizer_state_dict"
_MASTERS = None  # where a moment would have its name


class ZeroCheckpoint(NamedTuple):
    """A checkpoint's counters, and where each of its tensors is stored. It holds no tensor's data."""

    folder: Path
    weights: dict[str, PartitionedTensor]  # a tied one under its first name only
    marks: dict[str, Mark]
    ties: dict[str, str]  # from each other name to the first
    moments: dict[str, dict[str, PartitionedTensor]]  # by the optimizer's name for them, and then by weight
    step: int  # updates applied
    optimizer_step: int  # some releases take one more while they start
    loss_scale: LossScale | None
    uses_muon: bool


class _Vector(NamedTuple):
    """Where one group's flat vector is in an optimizer file, with its dtype and length."""

    keys: Keys
    entry: TensorInfo


class _Partition(NamedTuple):
    """One rank's optimizer file."""

    is_stage_3: bool
    ranks: int
    groups: list[dict[str | None, _Vector]]
    gaps: list[list[int]] | None  # after each parameter of each group
    steps: set[int]
    loss_scale: LossScale | None
    uses_muon: bool


def read_contents(path: Path) -> ZeroCheckpoint:
    """Index the checkpoint at `path`, and check that its files are from one save."""
    files = find_files(path)
    with _expecting(files.first_model) as model:
        _require_supported(files, model)
        groups = [{name: tuple(map(int, shape)) for name, shape in group.items()} for group in model["param_shapes"]]
        step = int(model["global_steps"]) - int(model["skipped_steps"])
    first = _partition_in(files.optimizers()[0])
    paths = files.optimizers(first.ranks)
    partitions = [first, *map(_partition_in, paths[1:])]
    for file, other in zip(paths, partitions, strict=True):
        if _outline(other) != _outline(first) or len(other.groups) != len(groups):
            compared_with = files.first_model if other is first else paths[0]
            raise damaged(file, f"it is not from the same save as {compared_with.name}")

    by_moment: dict[str | None, dict[str, PartitionedTensor]] = {_MASTERS: {}}
    for number, shapes in enumerate(groups):
        places = _places(shapes, number, paths, partitions)
        for moment, (keys, entry) in first.groups[number].items():
            found = {
                name: PartitionedTensor(shapes[name], entry.dtype, paths, keys, *place)
                for name, place in places.items()
            }
            by_moment.setdefault(moment, {}).update(found)
    weights, marks, ties = _with_untrained(by_moment[_MASTERS], files, first)
    moments = {moment: found for moment, found in by_moment.items() if moment is not None}
    optimizer_step = max(first.steps, default=step)
    return ZeroCheckpoint(
        files.folder, weights, marks, ties, moments, step, optimizer_step, first.loss_scale, first.uses_muon
    )


@contextlib.contextmanager
def _expecting(path: Path) -> Iterator[Any]:
    """A context that gives a file's contents. They could be anything, so errors in using them blame the file."""
    try:
        yield unpickled(path)
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"{path} does not hold what DeepSpeed's ZeRO writes: {error!r}. If it is whole, its release may be too old "
            "or too new: convert it with the zero_to_fp32.py beside it."
        ) from error


def _require_supported(files: Files, model: dict[str, Any]) -> None:
    degrees = model.get("checkpoint_parallel_dimensions", {})
    for what, applies in {
        "is pipeline-parallel": degrees.get("pp_degree", 1) > 1 or model["module"] is None,
        "is tensor-parallel": degrees.get("tp_degree", 1) > 1,
        "has mixture-of-experts layers": any(map(model.get, ("num_experts", "ds_autoep_layers", "autoep_layers"))),
    }.items():
        if applies:
            raise unsupported(files.folder, what, MERGE_FIRST)
    if model["param_shapes"] is None:
        fix = f"Its weights are whole, under 'module' in {files.first_model.name}."
        raise unsupported(files.folder, "was saved at stage 0 or with no optimizer", fix)


def _partition_in(path: Path) -> _Partition:
    with _expecting(path) as contents:
        zero = contents[_ZERO]
        is_stage_3 = "fp32_flat_groups" in zero
        masters = _ZERO, "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
        inner = _ZERO, _ZERO if is_stage_3 else "base_optimizer_state"
        optimizer = zero.get(inner[1]) or {"state": {}, "param_groups": []}  # people strip it to save space
        states: dict[int, Keys]
        if isinstance(optimizer, list):  # with elastic_checkpoint
            settings, states = [], {group: (*inner, group) for group in range(len(optimizer))}
        else:
            settings = optimizer["param_groups"]
            numbers = [number for group in settings for number in group["params"]]
            states = {group: (*inner, "state", n) for group, n in enumerate(numbers) if n in optimizer["state"]}

        is_lion = any("betas" in group and "eps" not in group for group in settings)
        unused = {"step", "exp_avg_sq"} if is_lion else {"step"}  # its CPU form keeps a second moment of zeros
        groups: list[dict[str | None, _Vector]] = []
        steps: set[int] = set()
        for group in range(len(value_at(contents, masters))):
            state = value_at(contents, states[group]) if group in states else {}
            keys_by_moment: dict[str | None, Keys] = {_MASTERS: (*masters, group)}
            keys_by_moment |= {
                key: (*states[group], key) for key, x in state.items() if isinstance(x, Tensor) and key not in unused
            }
            tensors = {moment: value_at(contents, keys) for moment, keys in keys_by_moment.items()}
            groups.append(
                {
                    moment: _Vector(keys_by_moment[moment], TensorInfo(x.dtype, (x.numel(),)))
                    for moment, x in tensors.items()
                }
            )
            if "step" in state:
                steps.add(int(state["step"]))
        counts = zero["partition_count"]
        (ranks,) = set(map(int, counts if isinstance(counts, list) else [counts]))
        gaps = zero.get("param_alignment_paddings")
        return _Partition(
            is_stage_3,
            ranks,
            groups,
            gaps and [list(map(int, group)) for group in gaps],
            steps,
            _loss_scale(zero.get("loss_scaler")),
            any(group.get("use_muon") for group in settings),
        )


def _loss_scale(scaler: Any) -> LossScale | None:
    """DeepSpeed's loss scaler as a `LossScale`, or None if it scales nothing.

    DeepSpeed keeps a scaler in every precision, and where nothing is scaled it is fixed at 1.
    """
    if not hasattr(scaler, "scale_window"):
        return None if scaler is None or scaler.cur_scale == 1 else LossScale(float(scaler.cur_scale), 0)
    # Its first window after an overflow is a step longer, and it goes on counting when the scale doubles.
    clean_steps = int(scaler.cur_iter - scaler.last_overflow_iter - 1)
    good_steps = max(clean_steps - 1, 0) % int(scaler.scale_window or 1)
    return LossScale(float(scaler.cur_scale), good_steps, int(scaler.delayed_shift - scaler.cur_hysteresis))


def _outline(partition: _Partition) -> Any:
    """All that the ranks of one save have in common."""
    return partition._replace(groups=[]), [{key: x.keys for key, x in group.items()} for group in partition.groups]


def _places(
    shapes: dict[str, Shape], number: int, paths: tuple[Path, ...], partitions: list[_Partition]
) -> dict[str, tuple[int, int, int]]:
    """The `run`, `offset` and `skip` of each parameter in a group, whose vectors must be as long as those imply."""
    first, ranks = partitions[0], len(partitions)
    places, end = {}, 0
    if first.is_stage_3:
        for name, shape in shapes.items():
            run = -(-math.prod(shape) // ranks)
            places[name] = run, end, 0
            end += run
        needed, padding = [end] * ranks, 0
    else:
        run = first.groups[number][_MASTERS].entry.shape[0]
        gaps = iter(first.gaps[number] if first.gaps else ())
        for name, shape in shapes.items():
            places[name] = run, 0, end
            end += math.prod(shape) + next(gaps, 0)
        needed = [min(run, max(end - rank * run, 0)) for rank in range(ranks)]
        needed[-1] = end - sum(needed[:-1])
        padding = 2 * ranks - 1  # which only some of DeepSpeed's optimizers trim
    for path, partition, length in zip(paths, partitions, needed, strict=True):
        for moment, (_, entry) in partition.groups[number].items():
            if not length <= entry.shape[0] <= length + padding or (not first.is_stage_3 and length > run):
                counted = f"{entry.shape[0]} elements of {moment or 'the weights'} in group {number}"
                raise damaged(path, f"it has {counted}, which does not fit the shapes in the model's file")
    return places


def _with_untrained(
    trained: dict[str, PartitionedTensor], files: Files, first: _Partition
) -> tuple[dict[str, PartitionedTensor], dict[str, Mark], dict[str, str]]:
    """All weights in the module's order, their marks, and the ties. Untrained ones are in the model's file."""
    (path,) = files.models(1, first.is_stage_3)
    with _expecting(path) as model:
        module = {name: x for name, x in model["module"].items() if isinstance(x, Tensor)}
        buffers = set(map(torch_private.without_activation_wrappers, model["buffer_names"]))
        frozen = dict(model.get("frozen_param_shapes") or {}) if first.is_stage_3 else {}
        # At stage 3 the module has an empty tensor for each parameter.
        full = {name: x for name, x in module.items() if not first.is_stage_3 or name in buffers}
        ties = _ties_by_memory(full, trained) | (dict(model.get("shared_params") or {}) if first.is_stage_3 else {})
        weights = {
            name: PartitionedTensor(tuple(x.shape), x.dtype, (path,), ("module", name), x.numel())
            for name, x in full.items()
            if name not in ties
        }
        paths = files.models(first.ranks, first.is_stage_3) if frozen else ()
        for name, shape in frozen.items():
            keys = "frozen_param_fragments", name
            run = -(-math.prod(shape) // first.ranks)
            weights[name] = PartitionedTensor(tuple(shape), value_at(model, keys).dtype, paths, keys, run)
        expected = model["global_steps"], {name: weights[name].run for name in frozen}
    for other in paths:
        with _expecting(other) as model:
            found = model["global_steps"], {name: x.numel() for name, x in model["frozen_param_fragments"].items()}
            if found != expected:
                raise damaged(other, f"it is not from the same save as {path.name}")
    weights |= trained
    weights = {name: weights[name] for name in [*module, *weights] if name in weights}
    marks = {name: Mark.BUFFER if name in buffers else Mark.FROZEN for name in weights}
    marks |= dict.fromkeys(trained, Mark.NONE)
    return weights, marks, {name: first_name for name, first_name in ties.items() if first_name in weights}


def _ties_by_memory(tensors: dict[str, Tensor], trained: dict[str, PartitionedTensor]) -> dict[str, str]:
    """From each untrained name to the first name with the same memory, a trained one if there is any.

    DeepSpeed's own list misses tied buffers and repeated modules, and takes all empty tensors for one.
    """
    firsts: dict[Any, str] = {}
    ties = {}
    for name in sorted(tensors, key=lambda name: name not in trained):
        tensor = tensors[name]
        first = firsts.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if first != name and tensor.numel() and name not in trained:
            ties[name] = first
    return ties

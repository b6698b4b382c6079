"""What a rank will hold and send, from shapes alone."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

import fzero.kernels.quantize as codec
from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_int
from fzero.optim.transform import Fused, Transform, require_transform
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import Mesh
from fzero.sharding.layout import Layout, layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Mark, mark_of
from fzero.sharding.specs import P, axes_of
from fzero.tables import Shown, Table, in_units
from fzero.training.axes import STATE_AXIS, batch_axes
from fzero.training.config import Config, config_from
from fzero.training.module_state.buffers import buffer_rules_from, buffer_ways
from fzero.training.offload import Offload
from fzero.training.params import placing
from fzero.training.params.zeropp import ACROSS, WITHIN, bits_for, has_two_hops
from fzero.training.precision import Precision, at_least_fp32, cast_positions
from fzero.training.quantize import Quantize
from fzero.training.update.opt_state import expected_state, state_specs
from fzero.tree import Flat, Path, Tree

_KINDS = (
    "master weights",
    "frozen leaves and buffers",
    "optimizer state",
    "compute copies",
    "gradients",
    "second state",
    "updates",
)
_TREES_IN_A_CHAIN = 3  # the gradients, and what one part of the optimizer takes and makes


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Shown):
    """Made by `plan`. The bytes are those of the rank that holds the most. It prints as a table."""

    bytes_by_kind: dict[str, int]
    """On its device."""
    offloaded_bytes: dict[str, int]
    """In host memory, under "cpu", and in each folder."""
    largest_unit: str
    """The path of the largest layer that is gathered at once at stage 3."""
    largest_unit_bytes: int
    bytes_sent: int
    """In one step, if the loss uses each leaf once. From stage 2, a leaf may travel again for each further use."""
    _title: str

    @property
    def state_bytes(self) -> int:
        """The sum of `bytes_by_kind`. Activations and the units in flight come on top."""
        return sum(self.bytes_by_kind.values())

    def _table(self) -> Table:
        rows = [(f"  {kind}", size) for kind, size in self.bytes_by_kind.items() if size]
        rows += [(f"offloaded to {location}", size) for location, size in self.offloaded_bytes.items()]
        rows = [("state", self.state_bytes), *rows, (f"largest unit, {self.largest_unit}", self.largest_unit_bytes)]
        return Table(
            self._title,
            ("", "a rank"),
            [(label, in_units(size)) for label, size in [*rows, ("sent in a step", self.bytes_sent)]],
            "<>",
            "Activations are not counted, and nor are the few units whose weights or gradients are in flight.",
        )


def plan(
    params: Tree,
    optimizer: Transform,
    *,
    ranks: int | Mapping[str, int] | Mesh,
    stage: int = 3,
    specs: Tree = None,
    microbatches: int = 1,
    clip_norm: float | None = None,
    frozen: rules.Selector = None,
    buffers: Mapping[str, str] | None = None,
    precision: str | Precision | None = None,
    offload: str | Offload | None = None,
    compile: bool = False,
    donate: bool = False,
    seed: int = 0,
    keep_gathered: float = 0,
    hpz: bool = False,
    quantize: Quantize | None = None,
) -> Plan:
    """Will it fit? The bytes that a rank of `zero` holds and sends with these options. Activations are not counted.

    `params` may be meta tensors, and no mesh is needed: `ranks` is a number, the sizes of a mesh's axes, or a mesh.

    >>> params = {"w": torch.empty(7_500_000_000, device="meta")}
    >>> options = {"ranks": 64, "precision": fz.Precision("bf16", grads="bf16"), "donate": True}
    >>> plans = [fz.plan(params, fz.optim.adamw(), stage=stage, **options) for stage in range(4)]
    >>> [round(each.state_bytes / 1e9, 1) for each in plans]
    [120.0, 31.4, 16.6, 1.9]
    """
    require_transform("optimizer", optimizer)
    config = config_from(
        stage=stage,
        microbatches=microbatches,
        clip_norm=clip_norm,
        precision=precision,
        offload=offload,
        compile=compile,
        donate=donate,
        seed=seed,
        keep_gathered=keep_gathered,
        hpz=hpz,
        quantize=quantize,
    )
    precision = config.precision
    grid, flat = _grid_of(ranks), trees.flatten(params)
    buffer_ways(flat, buffer_rules_from(buffers))
    config.require_axes(grid)
    chosen = {
        p: spec for p, spec in placing.param_specs(flat, specs, config, grid).items() if flat.first_places[p] == p
    }
    if not chosen:
        raise UsageError("fz.plan found no tensor in params. For a module, use the params from fz.functional(module).")
    trainable = placing.trainable_positions(flat, rules.rule_from("frozen", frozen))
    if precision is not None:
        rules.require_matches("keep_fp32", precision.keep_fp32, flat.names)
    trains, cast, axes = set(trainable), cast_positions(precision, flat, among=chosen), batch_axes(grid)
    stored = {
        p: at_least_fp32(flat.leaves[p].dtype) if precision and p in trains else flat.leaves[p].dtype for p in chosen
    }

    held, away, units = dict.fromkeys(_KINDS, 0), Counter[str](), Counter[Path]()
    gathers = crossings = on_use = 0
    reductions, locations, in_place = 0.0, config.offload, isinstance(optimizer, Fused)

    def hold(kind: str, size: int, location: Location = None) -> None:
        if location is None:
            held[kind] += size
        else:
            away[str(location)] += size
        if kind in ("master weights", "optimizer state") and not (donate and in_place):
            hold("second state", size, location)

    for position, spec in chosen.items():
        leaf, master = flat.leaves[position], stored[position]
        layout = layout_of(leaf.shape, spec, grid).within(axes, 0)
        shard, full = layout.row_length, math.prod(layout.shape)
        compute = precision.compute if precision and position in cast else master
        is_weight = master.is_floating_point and mark_of(leaf) is not Mark.BUFFER
        row = _row_bytes(shard, compute.itemsize, bits_for(layout, config.quantize.weights if is_weight else None))
        hosts = grid.size(ACROSS) if has_two_hops(layout, config) else 1
        is_copy = bool(layout.axes or compute != master or locations.params)
        kind = "master weights" if position in trains else "frozen leaves and buffers"
        hold(kind, shard * master.itemsize, locations.params)
        if config.stage == 3 and STATE_AXIS in axes_of(spec):
            # The ZeRO paper's 16-bit shard. A step makes it for each gather, and keeps only hpZ's share.
            cast_shard = shard * compute.itemsize * (compute != master and locations.params is None)
            hold("compute copies", hosts * row if hosts > 1 else cast_shard)
            on_use += full * compute.itemsize * is_copy
        elif is_copy:
            hold("compute copies", full * compute.itemsize)
        units[_unit_of(flat.paths[position])] += full * compute.itemsize
        crossings, gathers = crossings + (hosts - 1) * row, gathers + (layout.ranks - hosts) * row
        if position in trains:
            width = (precision.grads if precision and position in cast else at_least_fp32(master)).itemsize
            if config.stage >= 2 or locations.optimizer:
                hold("gradients", shard * width, locations.optimizer)
            if config.stage < 2:
                hold("gradients", full * width)
            if not in_place:  # the first takes the place of the gradients' shards
                hold("updates", shard * max(_TREES_IN_A_CHAIN * master.itemsize - width, 0), locations.optimizer)
            reductions += _reduced_bytes(layout, width, microbatches if config.stage >= 2 else 1, config)
    hold("compute copies", int(min(config.keep_gathered, on_use)))
    hold(
        "optimizer state",
        _optimizer_bytes(optimizer, flat, trainable, stored, chosen, config, grid),
        locations.optimizer,
    )

    passes = 2 * microbatches if config.keep_gathered < on_use else 1
    (unit, size), count = units.most_common(1)[0], sum(flat.leaves[position].numel() for position in chosen)
    title = f"Plan for {count:,} parameters at stage {stage} on {grid}"
    return Plan(held, dict(away), trees.dotted(unit), size, round(crossings + gathers * passes + reductions), title)


def _row_bytes(length: int, width: int, bits: int | None) -> int:
    return codec.coded_bytes(length, bits) if bits else length * width


def _reduced_bytes(layout: Layout, width: int, times: int, config: Config) -> float:
    """What a rank sends of one gradient: to the owners of its shards `times` a step, and then among their copies."""
    grid, shard, bits = layout.grid, layout.row_length, bits_for(layout, config.quantize.grads)
    scattered = (layout.ranks - 1) * _row_bytes(shard, width, bits)
    if has_two_hops(layout, config):
        hosts = grid.size(ACROSS)
        scattered = (grid.size(WITHIN) - 1) * _row_bytes(hosts * shard, width, bits)
        scattered += (hosts - 1) * _row_bytes(shard, width, bits)
    copies = grid.size(batch_axes(grid)) // layout.ranks
    share = codec.coded_bytes(-(-shard // copies), bits) if bits else shard * width / copies
    return scattered * times + 2 * (copies - 1) * share


def _grid_of(ranks: int | Mapping[str, int] | Mesh) -> Grid:
    sizes = ranks if isinstance(ranks, Mapping) else ranks.shape if isinstance(ranks, Mesh) else {STATE_AXIS: ranks}
    return Grid.of({axis: require_int("ranks", size, 1) for axis, size in sizes.items()})


def _unit_of(path: Path) -> Path:
    """A guess from the path alone: the innermost numbered module with others in it, or else the leaf's own."""
    keys = trees.dotted(path).split(".")
    depths = [depth + 1 for depth, key in enumerate(keys[:-2]) if key.isdigit()]
    return tuple(keys[: depths[-1]] if depths else keys if keys[-1].isdigit() else keys[:-1] or keys)


def _optimizer_bytes(
    optimizer: Transform,
    params: Flat,
    trainable: list[int],
    dtypes: Mapping[int, torch.dtype],
    specs: Mapping[int, P],
    config: Config,
    grid: Grid,
) -> int:
    outlines = {p: torch.empty(params.leaves[p].shape, dtype=dtypes[p], device="meta") for p in trainable}
    try:
        state = trees.flatten(optimizer.init(params.only(outlines)))
    except Exception as error:
        raise UsageError(
            f"The optimizer's init raised {error!r}. For fz.plan, it must work on meta tensors."
        ) from error
    placed = state_specs(state, expected_state(optimizer, params, trainable), params, specs, config)
    leaves: dict[int, Tensor] = {position: state.leaves[position] for position in placed}
    return sum(layout_of(leaf.shape, placed[p], grid).row_length * leaf.itemsize for p, leaf in leaves.items())

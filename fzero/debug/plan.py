"""What a rank will hold and send, from shapes alone."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

import fzero.kernels.quantize as codec
from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_int
from fzero.optim.transform import Fused, Transform, require_transform
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import Mesh
from fzero.sharding.layout import layout_of
from fzero.sharding.offload import Location
from fzero.sharding.specs import P
from fzero.tables import Shown, Table, in_units
from fzero.training.axes import STATE_AXIS, batch_axes
from fzero.training.collectives.zeropp import INTER_NODE, INTRA_NODE
from fzero.training.config import Config, config_from
from fzero.training.module_state.buffers import buffer_rules_from, buffer_ways
from fzero.training.offload import Offload
from fzero.training.params import placing
from fzero.training.params.table import Param, ParamTable, Storage, param_table
from fzero.training.precision import Precision, at_least_fp32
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
    remat: bool | float = False,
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
        remat=remat,
    )
    grid, flat = _grid_of(ranks), trees.flatten(params)
    buffer_ways(flat, buffer_rules_from(buffers))
    config.require_axes(grid)
    all_specs = placing.param_specs(flat, specs, config, grid)
    if not all_specs:
        raise UsageError("fz.plan found no tensor in params. For a module, use the params from fz.functional(module).")
    trainable = placing.trainable_positions(flat, rules.rule_from("frozen", frozen))
    if config.precision is not None:
        rules.require_matches("keep_fp32", config.precision.keep_fp32, flat.names)
    table = param_table(flat, _storages(flat, all_specs, set(trainable), config), config, grid, rank_index=0)

    memory = _MemoryEstimate(config, updates_in_place=isinstance(optimizer, Fused))
    memory.add_weights(table, set(trainable))
    memory.add_gradients(table[position] for position in trainable)
    memory.add("optimizer state", _optimizer_bytes(optimizer, flat, trainable, table, config), config.offload.optimizer)
    sent = _gathered_bytes(table, config) + sum(_reduced_bytes(table[position], config) for position in trainable)

    units = Counter[Path]()
    for position, param in table.items():
        units[_unit_of(flat.paths[position])] += _compute_bytes(param)
    [(unit, unit_bytes)] = units.most_common(1)
    count = sum(flat.leaves[position].numel() for position in table)
    title = f"Plan for {count:,} parameters at stage {stage} on {grid}"
    return Plan(memory.on_device, dict(memory.offloaded), trees.dotted(unit), unit_bytes, round(sent), title)


def _storages(params: Flat, specs: Mapping[int, P], trainable: set[int], config: Config) -> dict[int, Storage]:
    """How `trainer.init` would keep each leaf. A tied one is listed once."""
    storages, locations = {}, config.locations(specs, trainable)
    for position, spec in specs.items():
        if params.first_places[position] == position:
            dtype = params.leaves[position].dtype
            if config.precision is not None and position in trainable:
                dtype = at_least_fp32(dtype)
            storages[position] = Storage(spec, dtype, locations[position])
    return storages


class _MemoryEstimate:
    """Adds up the bytes that a rank holds, by kind."""

    def __init__(self, config: Config, updates_in_place: bool) -> None:
        self._config, self._updates_in_place = config, updates_in_place
        self.on_device = dict.fromkeys(_KINDS, 0)
        self.offloaded = Counter[str]()

    def add(self, kind: str, size: int, location: Location = None) -> None:
        if location is None:
            self.on_device[kind] += size
        else:
            self.offloaded[str(location)] += size
        is_updated = kind in ("master weights", "optimizer state")
        if is_updated and not (self._config.donate and self._updates_in_place):
            self.add("second state", size, location)

    def add_weights(self, table: ParamTable, trainable: set[int]) -> None:
        for position, param in table.items():
            kind = "master weights" if position in trainable else "frozen leaves and buffers"
            self.add(kind, param.layout.row_length * param.storage.dtype.itemsize, param.storage.location)
            self.add("compute copies", self._copy_bytes(param))
        self.add("compute copies", int(min(self._config.keep_gathered, _on_use_bytes(table, self._config))))

    def _copy_bytes(self, param: Param) -> int:
        if not _is_gathered_on_use(param, self._config):
            return _compute_bytes(param) if param.needs_copy else 0
        if param.keeps_cast_shard:
            return param.layout.row_length * param.compute_dtype.itemsize
        if param.two_hops:  # hpZ's copy within the host
            return param.layout.grid.size(INTER_NODE) * _weight_row_bytes(param)
        # The ZeRO paper's 16-bit shard. A step makes it for each gather, and does not keep it.
        has_cast_shard = param.compute_dtype != param.storage.dtype and param.storage.location is None
        return param.layout.row_length * param.compute_dtype.itemsize if has_cast_shard else 0

    def add_gradients(self, trainable: Iterable[Param]) -> None:
        stage, location = self._config.stage, self._config.offload.optimizer
        for param in trainable:
            shard, width = param.layout.row_length, param.grad_dtype.itemsize
            if stage >= 2 or location:
                self.add("gradients", shard * width, location)
            if stage < 2:
                self.add("gradients", math.prod(param.layout.shape) * width)
            if not self._updates_in_place:  # the first tree takes the place of the gradients' shards
                self.add("updates", shard * max(_TREES_IN_A_CHAIN * param.storage.dtype.itemsize - width, 0), location)


def _is_gathered_on_use(param: Param, config: Config) -> bool:
    return config.stage == 3 and param.can_gather_on_use


def _compute_bytes(param: Param) -> int:
    return math.prod(param.layout.shape) * param.compute_dtype.itemsize


def _on_use_bytes(table: ParamTable, config: Config) -> int:
    return sum(_compute_bytes(param) for param in table.values() if _is_gathered_on_use(param, config))


def _row_bytes(length: int, width: int, bits: int | None) -> int:
    return codec.coded_bytes(length, bits) if bits else length * width


def _weight_row_bytes(param: Param) -> int:
    return _row_bytes(param.layout.row_length, param.compute_dtype.itemsize, param.weight_bits)


def _gathered_bytes(table: ParamTable, config: Config) -> int:
    """What a rank sends in a step's all-gathers."""
    keeps_all = config.keep_gathered >= _on_use_bytes(table, config)
    sent = 0
    for param in table.values():
        # Once for each forward and each backward pass. With hpZ, only the first of them crosses the hosts.
        times = 2 * config.microbatches if _is_gathered_on_use(param, config) and not keeps_all else 1
        hosts = param.layout.grid.size(INTER_NODE) if param.two_hops else 1
        sent += (hosts - 1 + (param.layout.ranks - hosts) * times) * _weight_row_bytes(param)
    return sent


def _reduced_bytes(param: Param, config: Config) -> float:
    """What a rank sends of one gradient in a step: its reduce-scatters, and then the all-reduce among replicas."""
    layout, width, bits = param.layout, param.grad_dtype.itemsize, param.grad_bits
    grid, shard = layout.grid, layout.row_length
    if param.two_hops:
        hosts = grid.size(INTER_NODE)
        scattered = (grid.size(INTRA_NODE) - 1) * _row_bytes(hosts * shard, width, bits)
        scattered += (hosts - 1) * _row_bytes(shard, width, bits)
    else:
        scattered = (layout.ranks - 1) * _row_bytes(shard, width, bits)
    times = config.microbatches if config.stage >= 2 else 1
    replicas = grid.size(batch_axes(grid)) // layout.ranks
    part = codec.coded_bytes(-(-shard // replicas), bits) if bits else shard * width / replicas
    return scattered * times + 2 * (replicas - 1) * part


def _grid_of(ranks: int | Mapping[str, int] | Mesh) -> Grid:
    sizes = ranks if isinstance(ranks, Mapping) else ranks.shape if isinstance(ranks, Mesh) else {STATE_AXIS: ranks}
    return Grid.of({axis: require_int("ranks", size, 1) for axis, size in sizes.items()})


def _unit_of(path: Path) -> Path:
    """Guess a leaf's unit from its path: the innermost numbered module with others in it, or else its own module."""
    keys = trees.dotted(path).split(".")
    depths = [depth + 1 for depth, key in enumerate(keys[:-2]) if key.isdigit()]
    return tuple(keys[: depths[-1]] if depths else keys if keys[-1].isdigit() else keys[:-1] or keys)


def _optimizer_bytes(
    optimizer: Transform, params: Flat, trainable: list[int], table: ParamTable, config: Config
) -> int:
    """The bytes of a rank's shards of the optimizer's state."""
    specs = {position: param.storage.spec for position, param in table.items()}
    grid = next(iter(table.values())).layout.grid
    outlines = {p: torch.empty(params.leaves[p].shape, dtype=table[p].storage.dtype, device="meta") for p in trainable}
    try:
        state = trees.flatten(optimizer.init(params.only(outlines)))
    except Exception as error:
        raise UsageError(
            f"The optimizer's init raised {error!r}. For fz.plan, it must work on meta tensors."
        ) from error
    placed = state_specs(state, expected_state(optimizer, params, trainable), params, specs, config)
    leaves: dict[int, Tensor] = {position: state.leaves[position] for position in placed}
    return sum(layout_of(leaf.shape, placed[p], grid).row_length * leaf.itemsize for p, leaf in leaves.items())

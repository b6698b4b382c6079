"""What a rank will hold and send, from shapes alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.errors import UsageError, require_int
from fzero.optim.transform import Fused, Transform, require_transform
from fzero.runtime.grid import Grid
from fzero.runtime.mesh import Mesh
from fzero.sharding.layout import layout_of
from fzero.sharding.offload import Location
from fzero.sharding.specs import P
from fzero.training.axes import STATE_AXIS
from fzero.training.collectives.zeropp import INTER_NODE
from fzero.training.config import Config, config_from
from fzero.training.module_state.buffers import buffer_rules_from, buffer_ways
from fzero.training.offload import Offload
from fzero.training.params import placing
from fzero.training.params.table import Param, ParamTable, Storage, param_table
from fzero.training.planning import traffic
from fzero.training.planning.plan import STATE_KINDS, Plan
from fzero.training.precision import Precision, at_least_fp32
from fzero.training.quantize import Quantize
from fzero.training.update.opt_state import expected_state, state_specs
from fzero.tree import Flat, Tree

_TREES_IN_A_CHAIN = 3  # the gradients, and what one part of the optimizer takes and makes


def plan(
    params: Tree,
    optimizer: Transform,
    *,
    ranks: int | Mapping[str, int] | Mesh,
    stage: int = 3,
    specs: Tree = None,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    bitwise: bool = False,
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
    """The state that a rank of `zero` holds with these options, and what it sends. Activations are not counted.

    These are the ZeRO paper's figures. `trainer.plan` also runs the loss, and gives the peak of a real step.

    `params` may be meta tensors, and no mesh is needed: `ranks` is a number, the sizes of a mesh's axes, or a mesh.
    It has no batch, so with `microbatch_size` it counts what one microbatch a rank sends.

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
        microbatch_size=microbatch_size,
        bitwise=bitwise,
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
    return Plan(
        memory.on_device,
        dict(memory.offloaded),
        *traffic.largest_unit(flat, table),
        traffic.bytes_sent(table, trainable, config),
        traffic.title(flat, table, config, grid),
    )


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
        self.on_device = dict.fromkeys(STATE_KINDS, 0)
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
        self.add("compute copies", int(min(self._config.keep_gathered, traffic.on_use_bytes(table, self._config))))

    def _copy_bytes(self, param: Param) -> int:
        if not traffic.is_gathered_on_use(param, self._config):
            return traffic.compute_bytes(param) if param.needs_copy else 0
        if param.keeps_cast_shard:
            return param.layout.row_length * param.compute_dtype.itemsize
        if param.two_hops:  # hpZ's copy within the host
            return param.layout.grid.size(INTER_NODE) * traffic.weight_row_bytes(param)
        # The ZeRO paper's 16-bit shard. A step makes it for each gather, and does not keep it.
        has_cast_shard = param.compute_dtype != param.storage.dtype and param.storage.location is None
        return param.layout.row_length * param.compute_dtype.itemsize if has_cast_shard else 0

    def add_gradients(self, trainable: Iterable[Param]) -> None:
        stays_sharded, location = self._config.reduces_each_microbatch, self._config.offload.optimizer
        for param in trainable:
            shard, width = param.layout.row_length, param.grad_dtype.itemsize
            if stays_sharded or location:
                self.add("gradients", shard * width, location)
            if not stays_sharded:
                self.add("gradients", math.prod(param.layout.shape) * width)
            if not self._updates_in_place:  # the first tree takes the place of the gradients' shards
                self.add("updates", shard * max(_TREES_IN_A_CHAIN * param.storage.dtype.itemsize - width, 0), location)


def _grid_of(ranks: int | Mapping[str, int] | Mesh) -> Grid:
    sizes = ranks if isinstance(ranks, Mapping) else ranks.shape if isinstance(ranks, Mesh) else {STATE_AXIS: ranks}
    return Grid.of({axis: require_int("ranks", size, 1) for axis, size in sizes.items()})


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

"""What is known of each parameter before a step: its layout and its dtypes. A step and `plan` read the same table."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from fzero import tree as trees
from fzero.runtime.grid import Grid
from fzero.runtime.rank import Rank
from fzero.sharding.layout import Layout, layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Mark, Sharded, distinct, layout_of_leaf, location_of, mark_of
from fzero.sharding.specs import P, axes_of
from fzero.training.axes import STATE_AXIS, batch_axes
from fzero.training.config import Config
from fzero.training.precision import cast_positions, holds_numbers
from fzero.training.quantize import BITS
from fzero.tree import Flat


class Storage(NamedTuple):
    """How a leaf is kept between steps."""

    spec: P
    dtype: torch.dtype
    location: Location


class Param(NamedTuple):
    """One row of the table."""

    name: str
    order: int  # its place in the tree as it was written, which is close to the order of use
    storage: Storage
    layout: Layout  # along the batch axes. A split along the user's own axes is never gathered
    is_buffer: bool
    is_cast: bool  # whether `precision` applies to it
    compute_dtype: torch.dtype
    grad_dtype: torch.dtype  # in which its gradient, if it has one, is summed and sent
    two_hops: bool  # whether hpZ moves it between hosts and within them in separate collectives
    weight_bits: int | None  # of the codes in which it is gathered, if it is quantised
    grad_bits: int | None  # likewise, for its gradient
    keeps_cast_shard: bool  # for the step, so that an offloaded master comes to the device once, and not for each use

    @property
    def full_bytes(self) -> int:
        """The size of the gathered tensor, with its padding."""
        return self.layout.padded_size * self.compute_dtype.itemsize

    @property
    def needs_gather(self) -> bool:
        """Whether the tensor that the loss computes with differs from this rank's shard."""
        return bool(self.layout.axes) or self.compute_dtype != self.storage.dtype

    @property
    def needs_copy(self) -> bool:
        """Whether computing with it takes memory on the device, on top of the state."""
        return self.needs_gather or self.storage.location is not None

    @property
    def can_gather_on_use(self) -> bool:
        """Whether stage 3 gathers it for each use, and frees it afterwards.

        A lone rank has nothing to gather, but need not hold all its casts, or all that is offloaded, at once.
        """
        is_split = bool(self.layout.axes) or STATE_AXIS in axes_of(self.storage.spec)
        return is_split and self.needs_copy and not self.is_buffer


ParamTable = Mapping[int, Param]  # by the leaf's position in the flattened tree


def param_table(
    flat: Flat, storages: Mapping[int, Storage], config: Config, grid: Grid, rank_index: int, *, is_const: bool = False
) -> ParamTable:
    """A row for each leaf of `flat` that is in `storages`. `is_const` says that `flat` is the tuple of consts."""
    precision, axes = config.precision, batch_axes(grid)
    cast = cast_positions(precision, flat, skip=int(is_const), among=storages)
    order = {position: place for place, position in enumerate(trees.written_order(flat))}
    table = {}
    for position, storage in storages.items():
        leaf = flat.leaves[position]
        layout = layout_of(leaf.shape, storage.spec, grid).within(axes, rank_index)
        is_buffer = mark_of(leaf) is Mark.BUFFER

        if precision is not None and position in cast:
            compute_dtype, grad_dtype = precision.compute, precision.grads
        else:
            compute_dtype = storage.dtype
            grad_dtype = torch.float64 if storage.dtype == torch.float64 else torch.float32

        # Biases and norms are never quantised: they are few bytes, and the most sensitive.
        is_matrix = len(layout.shape) > 1
        is_sent_weight = bool(layout.axes) and holds_numbers(leaf) and not is_buffer and not is_const
        two_hops = config.hpz and len(layout.axes) == 2
        weight_bits = _bits(config.quantize.weights) if is_matrix and is_sent_weight else None
        # Someone who offloads `params` wants no weights on the device. hpZ keeps a copy of its own.
        is_offloaded_master = storage.location is not None and config.offload.params is None and not is_const
        is_gathered_plainly = config.stage == 3 and not two_hops and not weight_bits
        table[position] = Param(
            name=f"consts.{flat.names[position]}" if is_const else flat.names[position],
            order=order[position],
            storage=storage,
            layout=layout,
            is_buffer=is_buffer,
            is_cast=position in cast,
            compute_dtype=compute_dtype,
            grad_dtype=grad_dtype,
            two_hops=two_hops,
            weight_bits=weight_bits,
            grad_bits=_bits(config.quantize.grads) if is_matrix else None,
            keeps_cast_shard=is_offloaded_master and is_gathered_plainly and config.master_location is not None,
        )
    return table


def _bits(kind: str | None) -> int | None:
    return None if kind is None else BITS[kind]


def step_table(rank: Rank, config: Config, params: Flat, consts: Flat, tangents: Mapping[int, Sharded]) -> ParamTable:
    """The table of all sharded leaves of a call, numbered as `step_leaves` numbers them."""
    table = dict(_table_of_sharded(rank, config, params, is_const=False))
    offset = len(params.leaves)
    for position, const in _table_of_sharded(rank, config, consts, is_const=True).items():
        table[offset + position] = const._replace(order=offset + const.order)
    for position, tangent in tangents.items():
        param = table[position]
        name = f"the tangent of {param.name}"
        table[~position] = param._replace(
            name=name, storage=_storage_of(tangent), weight_bits=None, keeps_cast_shard=False
        )
    return table


def step_leaves(params: Flat, consts: Flat, tangents: Mapping[int, Sharded]) -> dict[int, Sharded]:
    """The sharded leaves of a call by position: those of `params`, then those of `consts`. Tangent p is at ~p."""
    leaves = distinct(params)
    leaves |= {len(params.leaves) + position: leaf for position, leaf in distinct(consts).items()}
    leaves |= {~position: tangent for position, tangent in tangents.items()}
    return leaves


def _table_of_sharded(rank: Rank, config: Config, flat: Flat, *, is_const: bool) -> ParamTable:
    """The table of a tree's sharded leaves. It is made once, and then used by each call on a tree like this one."""
    leaves = distinct(flat)
    if not leaves:
        return {}
    options = config.precision, config.hpz, config.quantize, config.stage, config.offload, is_const
    kinds = tuple((p, layout_of_leaf(x), x.dtype, location_of(x), mark_of(x)) for p, x in leaves.items())
    key = Param, options, kinds, tuple(flat.names), tuple(flat.first_places), tuple(trees.written_order(flat))
    # A function may answer otherwise next time.
    can_reuse = config.precision is None or not callable(config.precision.keep_fp32)
    table = rank.recall(key) if can_reuse else None
    if table is None:
        storages = {position: _storage_of(leaf) for position, leaf in leaves.items()}
        table = param_table(flat, storages, config, rank.grid, rank.index, is_const=is_const)
    if can_reuse:
        rank.remember(key, table)
    return table


def _storage_of(leaf: Sharded) -> Storage:
    return Storage(leaf.spec, leaf.dtype, location_of(leaf))

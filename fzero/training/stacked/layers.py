"""One layer of a stacked leaf, as a row of the step's table.

A layer has a position of its own, which any rank can decode. So it is gathered, cached, prefetched and reduced like a
leaf, and no rank needs to know beforehand which leaves are stacked.
"""

import functools
import math

from torch import Tensor

from fzero.runtime.grid import Axes
from fzero.sharding.layout import Layout, Shape, layout_of
from fzero.sharding.specs import P, axes_by_dim
from fzero.training.axes import BATCH_AXES
from fzero.training.params.cache import SMALL_BYTES
from fzero.training.params.table import Param

_MOST_LEAVES = 2**32
_MOST_SMALL_LAYERS = 256  # more small rows are a table, such as an embedding, which is quicker to gather at once


def layer_position(position: int, index: int) -> int:
    """The position of a leaf's layer. As with leaves, the tangent of the layer at p is at ~p."""
    return ~layer_position(~position, index) if position < 0 else (index + 1) * _MOST_LEAVES + position


def leaf_and_layer(position: int) -> tuple[int, int | None]:
    """The inverse of `layer_position`. A whole leaf has no layer."""
    count, leaf = divmod(max(position, ~position), _MOST_LEAVES)
    return ~leaf if position < 0 else leaf, count - 1 if count else None


def has_layers(param: Param) -> bool:
    """Whether dimension 0 of a leaf that has more can be gathered one index at a time, and may be worth it."""
    layout = param.layout
    is_coded_matrix = len(layout.shape) == 2 and (param.weight_bits or param.grad_bits)  # a row would not be rounded
    if layout.shape[0] < 2 or is_coded_matrix:
        return False
    # Along the user's own axis, ranks may have different numbers of layers.
    first = axes_by_dim(param.storage.spec, len(layout.shape))[0]
    is_simple = set(first) <= set(BATCH_AXES) and layout.grid.active(first) in ((), layout.axes)
    return is_simple and (layout.shape[0] <= _MOST_SMALL_LAYERS or param.full_bytes > SMALL_BYTES * layout.shape[0])


def layer_of_view(view: Tensor, shape: Shape) -> int | None:
    """The layer in which a view of a contiguous leaf lies, if it lies in one."""
    if len(shape) < 2 or not view.numel():
        return None
    size, start = math.prod(shape[1:]), int(view.storage_offset())
    last = start + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
    return start // size if start // size == last // size else None


class OwnedLayout(Layout):
    """The layout of a layer that one rank along `axes` has in full, because the leaf's spec splits the layers."""

    def __init__(self, stack: Layout, index: int) -> None:
        super().__init__(stack.shape[1:], P(), stack.grid)
        self.axes: Axes = stack.axes
        shard, self.index_in_shard = divmod(index, stack.padded_shard[0])
        self.owner = 0  # counted along the axes in the mesh's order, as collectives do, and not in the spec's
        for axis in reversed(axes_by_dim(stack.spec, len(stack.shape))[0]):
            shard, place = divmod(shard, self.grid.size([axis]))
            self.owner += place and place * self.grid.size(self.axes[self.axes.index(axis) + 1 :])

    def slices(self, rank: int) -> tuple[slice, ...]:
        is_owner = self.grid.index(rank, self.axes) == self.owner
        return tuple(slice(0, length * is_owner) for length in self.shape)


def index_in_shard(layer: Layout, index: int, rank: int) -> int | None:
    """Where a rank's shard of a stacked leaf has its part of the layer `index`, if it has any."""
    if not isinstance(layer, OwnedLayout):
        return index
    return layer.index_in_shard if layer.grid.index(rank, layer.axes) == layer.owner else None


class TableWithLayers(dict[int, Param]):
    """A step's table, which can also be asked for any layer. It lists only the leaves."""

    def __missing__(self, position: int) -> Param:
        leaf, index = leaf_and_layer(position)
        if index is None:
            raise KeyError(position)
        return _layer_of(self[leaf], index)


@functools.lru_cache(maxsize=4096)
def _layer_of(param: Param, index: int) -> Param:
    stack = param.layout
    is_owned = bool(stack.grid.active(axes_by_dim(stack.spec, len(stack.shape))[0]))
    layout = OwnedLayout(stack, index) if is_owned else layout_of(stack.shape[1:], P(*list(stack.spec)[1:]), stack.grid)
    has_codes = not is_owned and len(layout.shape) > 1
    return param._replace(
        name=f"{param.name}[{index}]",
        layout=layout,
        two_hops=param.two_hops and not is_owned,
        weight_bits=param.weight_bits if has_codes else None,
        grad_bits=param.grad_bits if has_codes else None,
    )

"""What a step gathers and sends, from the table of its parameters."""

import math
from collections import Counter
from collections.abc import Iterable

import fzero.kernels.quantize as codec
from fzero import tree as trees
from fzero.runtime.grid import Grid
from fzero.training.axes import batch_axes
from fzero.training.collectives.zeropp import INTER_NODE, INTRA_NODE
from fzero.training.config import Config
from fzero.training.params.table import Param, ParamTable
from fzero.tree import Flat, Path


def title(params: Flat, table: ParamTable, config: Config, grid: Grid) -> str:
    count = sum(params.leaves[position].numel() for position in table)
    return f"Plan for {count:,} parameters at stage {config.stage} on {grid}"


def largest_unit(params: Flat, table: ParamTable) -> tuple[str, int]:
    """The path and the bytes of the largest layer."""
    units = Counter[Path]()
    for position, param in table.items():
        units[_unit_of(params.paths[position])] += compute_bytes(param)
    [(unit, size)] = units.most_common(1)
    return trees.dotted(unit), size


def bytes_sent(table: ParamTable, trainable: Iterable[int], config: Config) -> int:
    return round(_gathered_bytes(table, config) + sum(_reduced_bytes(table[p], config) for p in trainable))


def is_gathered_on_use(param: Param, config: Config) -> bool:
    return config.stage == 3 and param.can_gather_on_use


def compute_bytes(param: Param) -> int:
    return math.prod(param.layout.shape) * param.compute_dtype.itemsize


def on_use_bytes(table: ParamTable, config: Config) -> int:
    return sum(compute_bytes(param) for param in table.values() if is_gathered_on_use(param, config))


def _row_bytes(length: int, width: int, bits: int | None) -> int:
    return codec.coded_bytes(length, bits) if bits else length * width


def weight_row_bytes(param: Param) -> int:
    return _row_bytes(param.layout.row_length, param.compute_dtype.itemsize, param.weight_bits)


def _gathered_bytes(table: ParamTable, config: Config) -> int:
    """What a rank sends in a step's all-gathers."""
    keeps_all = config.keep_gathered >= on_use_bytes(table, config)
    sent = 0
    for param in table.values():
        # Once for each forward and each backward pass. With hpZ, only the first of them crosses the hosts.
        times = 2 * config.microbatches if is_gathered_on_use(param, config) and not keeps_all else 1
        hosts = param.layout.grid.size(INTER_NODE) if param.two_hops else 1
        sent += (hosts - 1 + (param.layout.ranks - hosts) * times) * weight_row_bytes(param)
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
    times = config.microbatches if config.reduces_each_microbatch else 1
    replicas = grid.size(batch_axes(grid)) // layout.ranks
    if config.bitwise:  # each microbatch's gradient goes to all ranks in parts, and the replicas then gather theirs
        return -(-shard // replicas) * width * (times * (layout.ranks * replicas - 1) + replicas - 1)
    part = codec.coded_bytes(-(-shard // replicas), bits) if bits else shard * width / replicas
    return scattered * times + 2 * (replicas - 1) * part


def _unit_of(path: Path) -> Path:
    """Guess a leaf's unit from its path: the innermost numbered module with others in it, or else its own module."""
    keys = trees.dotted(path).split(".")
    depths = [depth + 1 for depth, key in enumerate(keys[:-2]) if key.isdigit()]
    return tuple(keys[: depths[-1]] if depths else keys if keys[-1].isdigit() else keys[:-1] or keys)

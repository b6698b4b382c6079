"""`load_deepspeed`. Each rank reads its own shards from whichever of DeepSpeed's partitions hold them."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.checkpoint.reading import ShardToRead, mesh_of_like, raising_on_all_ranks, read_shards
from fzero.interop.deepspeed.checkpoint.contents import read_contents
from fzero.interop.deepspeed.checkpoint.matching import Wanted, matched
from fzero.interop.deepspeed.checkpoint.pickles import PartitionedTensor, PartitionReader
from fzero.paths import as_path
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import run
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, marked
from fzero.training.state import State
from fzero.tree import Tree

_NAME = "fz.load_deepspeed"
_ALL: Any = Ellipsis


def load_deepspeed(path: str | os.PathLike[str], like: Tree = None) -> Tree:
    """What DeepSpeed's `save_checkpoint` stored at ZeRO stage 1, 2 or 3. No code from its pickles is run.

    `path` is the folder that has `latest`, or that of one tag. If `like` is a state, the result has the master weights,
    the optimizer's moments, the step and the loss scale. If it is params, it has the weights that those name, and no
    others. Either may be abstract and on any mesh: the result has its layouts and dtypes, and each rank reads only its
    own shards.

    Without `like`, it is a state of plain tensors. Its `opt_state` is a dict by DeepSpeed's names, such as "exp_avg".

    >>> params, apply = fz.functional(torch.nn.Linear(3, 5, device="meta"))
    >>> trainer = fz.zero(lambda params, x: apply(params["up"], x).sum(), fz.optim.adamw(), mesh)
    >>> fz.load_deepspeed(deepspeed_folder, like=trainer.init({"up": params}).params)
    {'up': {'weight': Sharded(float32[5, 3], P('data')), 'bias': Sharded(float32[5], P('data'))}}
    >>> state = fz.load_deepspeed(deepspeed_folder)
    >>> state.step, state.opt_state["exp_avg"]["up.weight"].shape
    (7, torch.Size([5, 3]))
    """
    folder = as_path(path)
    reader = PartitionReader()
    mesh = mesh_of_like(like)
    with raising_on_all_ranks(mesh, _NAME):
        contents = read_contents(folder)
        flat = trees.flatten(matched(State(_ALL, _ALL, 0, _ALL) if like is None else like, contents))
        wanted = {p: flat.leaves[p] for p in flat.first_places if isinstance(flat.leaves[p], Wanted)}
        loaded: dict[int, Any] = {
            p: marked(_read(reader, x.spread, _full_region(x), x.dtype), x.mark)
            for p, x in wanted.items()
            if not isinstance(x.like, Sharded)
        }
    if mesh is not None:
        targets = {p: ShardToRead.like(x.like, x.spread) for p, x in wanted.items() if p not in loaded}
        loaded |= run(mesh, _NAME, _read_shards, f"{contents.folder.name} at step {contents.step}", targets)
    return flat.replacing(loaded)


def _full_region(wanted: Wanted) -> tuple[slice, ...]:
    return tuple(slice(0, length) for length in (wanted.spread or wanted.like).shape)


def _read(
    reader: PartitionReader, spread: PartitionedTensor | None, cuts: tuple[slice, ...], dtype: torch.dtype
) -> Tensor:
    """A region of a stored tensor, or zeros if none is stored."""
    if spread is None:
        return torch.zeros([cut.stop - cut.start for cut in cuts], dtype=dtype, device="cpu")
    return reader.region(spread, cuts, dtype)


def _read_shards(rank: Rank, save: str, targets: dict[int, ShardToRead]) -> dict[int, Sharded]:
    facts = [
        (t.source and t.source._replace(files=()), t.layout.shape, t.layout.spec, t.dtype) for t in targets.values()
    ]
    rank.checker.barrier(
        f"{_NAME} of {save} #{digest(facts):x}", hint=f"All ranks must call {_NAME} with one like, on one checkpoint."
    )
    return read_shards(rank, targets, functools.partial(_read, PartitionReader()))

"""Moving the rows of an `fz.local` batch to the ranks whose turn they are, for `microbatch_size`."""

import pickle
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.backend.transport import host_memory
from fzero.runtime.grid import by_value, name_ranks
from fzero.runtime.rank import Rank
from fzero.runtime.serialization import pickling
from fzero.training.axes import batch_axes
from fzero.training.batch.ragged import Rows

T = TypeVar("T")


def first_place(rank: Rank, count: int, kind: str) -> int:
    """How many rows or microbatches the processes before this one have. All that have any must name one `kind`."""
    axes = batch_axes(rank.grid)
    everyone = rank.checker.barrier("dealing out the microbatches", (count, kind))
    if len(kinds := by_value({peer: kind for peer, (count, kind) in enumerate(everyone) if count})) > 1:
        lines = "".join(f"\n  {name_ranks(ranks)}: {kind}" for kind, ranks in list(kinds.items())[:4])
        raise UsageError(
            f"With microbatch_size, the processes' rows must join into one batch, but their shapes differ:{lines}\n"
            "Give fz.loader the microbatch_size too, so that it pads each microbatch alone. Or pad to a fixed length."
        )
    return sum(everyone[peer][0] for peer in rank.peers(axes)[: rank.along(axes)])


def send_to_their_ranks(rank: Rank, pieces: Mapping[int, T]) -> list[list[T]]:
    """Send this process's piece of each microbatch, by its place, to the rank that runs it.

    Returns the pieces of each of this rank's microbatches, in the order of the batch.
    """
    axes, transport = batch_axes(rank.grid), rank.transport
    count = rank.grid.size(axes)
    outgoing: list[dict[int, T]] = [{} for _ in range(count)]
    for place, piece in pieces.items():
        outgoing[place % count][place] = _compact(piece)
    messages = list(map(pickling.dumps, outgoing))
    sending = list(map(len, messages))
    data = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(rank.device)

    with rank.checker.committed():
        sizes = torch.tensor(sending, device=rank.device)
        receiving = transport.read(transport.all_to_all(sizes, [1] * count, [1] * count, axes).wait())
        arrived = transport.to_host(transport.all_to_all(data, sending, receiving, axes).wait())

    by_place: dict[int, list[T]] = {}
    for message in arrived.split_with_sizes(receiving):
        for place, piece in pickle.loads(host_memory(message)).items():
            by_place.setdefault(place, []).append(piece)
    return [by_place[place] for place in sorted(by_place)]


def _compact(tree: Any) -> Any:
    """`tree` with its tensors on the host, and with memory of their own: a pickle holds all that a view is of."""

    def compact(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return Rows(_compact(leaf.entries))
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True).requires_grad_(leaf.requires_grad)
        return leaf

    return trees.map_leaves(compact, tree)

"""`loader`: batches that depend on a seed and their number, so that a run resumes anywhere and on any mesh."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fzero.errors import UsageError, refuse, require_int
from fzero.loop.loader_workers import WorkerSetup, holding_back_signals
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, grid_of
from fzero.runtime.rng import keeping_rng, seed_rng
from fzero.sharding.local import Local
from fzero.training.axes import batch_axes
from fzero.training.batch.ragged import microbatches
from fzero.training.batch.randomness import rng_fingerprint
from fzero.tree import Tree

_CPU = torch.device("cpu")
_OWN_ORDER = "use shuffle= and seed=; for another order, pass torch.utils.data.Subset(dataset, indices)"
_REFUSED = {
    "sampler": _OWN_ORDER,
    "batch_sampler": _OWN_ORDER,
    "generator": "use seed=",
    "in_order": "batches must come in order",
}


def loader(
    dataset: Any,
    mesh: Mesh,
    batch_size: int,
    *,
    start: int = 0,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    microbatch_size: int | None = None,
    **dataloader_options: Any,
) -> Iterable[Tree]:
    """Batches of `dataset` for `trainer.step` or `evaluate`, from torch's `DataLoader`. `batch_size` is global.

    Batch k depends on `seed` and k alone, and so do the random numbers that the data set draws for it. An epoch has
    each example once, so its last batch may be short. Under a launcher each process reads only its own rows, and gets
    them in `fz.local`.

    Args:
        start: the number of the first batch, counted over all epochs. Earlier ones are not read.
        epochs: with None, the result is an endless iterator. Otherwise it has a `len`, and each loop over it begins
            at `start`.
        microbatch_size: collate so many examples at a time, and yield `fz.microbatches`. The padding and the random
            numbers of a `collate_fn` are then the same for any number of processes.
        dataloader_options: such as `num_workers`, `collate_fn`, `pin_memory` and `drop_last`.

    >>> list(fz.loader(torch.arange(5), mesh, 2, shuffle=False, epochs=2, start=2))
    [tensor([4]), tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """
    grid = grid_of(mesh)
    axes = batch_axes(grid) if mesh.process_count > 1 else ()
    # DataLoader's own defaults are accepted.
    options = {name: x for name, x in dataloader_options.items() if x is not None and (name, x) != ("in_order", True)}
    refuse(
        "fz.loader chooses the order itself, so it cannot take these",
        [f"{name}: {fix}" for name, fix in _REFUSED.items() if name in options],
        "Or pass the batches of your own DataLoader to trainer.step.",
    )
    sampler = _Sampler(
        examples=_length_of(dataset),
        batch_size=require_int("batch_size", batch_size, 1),
        seed=require_int("seed", seed),
        shuffle=bool(shuffle),
        drop_last=bool(options.pop("drop_last", False)),
        microbatch_size=None if microbatch_size is None else require_int("microbatch_size", microbatch_size, 1),
        start=require_int("start", start, 0),
        epochs=None if epochs is None else require_int("epochs", epochs, 0),
        part=grid.index(mesh.process_index, axes),
        parts=grid.size(axes),
    )
    if sampler.batches_per_epoch == 0:
        raise UsageError(
            f"The data set has {sampler.examples} examples, which make no batch of {batch_size}. "
            f"Give it more{', or leave drop_last=False' if sampler.examples else ''}."
        )
    batches = Loader(dataset, sampler, options, is_launched=mesh.process_count > 1)
    return iter(batches) if epochs is None else batches


def _length_of(dataset: Any) -> int:
    """The number of examples. Refuse what cannot be read by index."""
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise UsageError(
            f"The data set has the keys {list(itertools.islice(dataset, 5))}, and fz.loader reads it by index. "
            "Pass one split, or join columns with torch.utils.data.StackDataset(**columns)."
        )
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"fz.loader reads a data set by index, which a {type(dataset).__name__} does not allow. Pass one that has "
            "__len__ and __getitem__. For a stream, give trainer.step the batches of "
            "itertools.islice(DataLoader(stream, batch_size), start, None), which every process must get alike."
        )
    return len(dataset)


class _Part(NamedTuple):
    """One process's part of a batch, or one microbatch."""

    indices: list[int]
    epoch_seed: int
    collate_seed: int


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Yields this process's part of each batch from `start` on. It is the rows that a step would give its rank."""

    examples: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    microbatch_size: int | None
    # The repr has only what all processes must share.
    start: int = dataclasses.field(repr=False)
    epochs: int | None = dataclasses.field(repr=False)
    part: int = dataclasses.field(repr=False)
    parts: int = dataclasses.field(repr=False)

    @property
    def batches_per_epoch(self) -> int:
        full, rest = divmod(self.examples, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[_Part | list[_Part]]:
        first_epoch, first = divmod(self.start, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch) if self.epochs is None else range(first_epoch, self.epochs):
            seed = digest((self.seed, epoch))
            order: Any = range(self.examples)
            if self.shuffle:  # NumPy promises that RandomState draws the same in every release
                order = np.random.RandomState(divmod(seed, 2**32)).permutation(self.examples)
            for position in range(first, self.batches_per_epoch):
                rows = order[position * self.batch_size : (position + 1) * self.batch_size]
                yield self._own_part(np.asarray(rows), seed, position)
            first = 0

    def _own_part(self, rows: np.ndarray, seed: int, position: int) -> _Part | list[_Part]:
        if (size := self.microbatch_size) is None:
            return _Part(
                np.array_split(rows, self.parts)[self.part].tolist(), seed, digest((seed, position, self.part))
            )
        places = np.array_split(np.arange(-(-len(rows) // size)), self.parts)[self.part].tolist()
        return [_Part(rows[p * size : (p + 1) * size].tolist(), seed, digest((seed, position, p))) for p in places]


class _PartReader:
    """Reads and collates a `_Part`. Each example has its own random numbers, whichever process reads it.

    Seeding costs more than a simple read, and `__getitems__` leaves no room for it. So a data set that has drawn no
    random number is read without. If it draws one after all, that part is read again.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Tree]) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._has_getitems = callable(getattr(dataset, "__getitems__", None))
        self._reads_at_once = self._has_getitems
        self._has_drawn = False

    def __getitem__(self, part: _Part | list[_Part]) -> Tree:
        if isinstance(part, list):
            return microbatches(map(self.__getitem__, part))
        if not part.indices:  # a collate_fn need not take an empty list
            return microbatches([])
        with keeping_rng(_CPU):
            seed_rng(_CPU, digest(part.collate_seed))
            examples = self._watched(self._read_all, part.indices) if self._reads_at_once else []
            # Anything but a list is collated already, and cannot be made of single examples.
            if isinstance(examples, list) and (self._has_drawn or not self._reads_at_once):
                examples = [self._read_seeded(part.epoch_seed, index) for index in part.indices]
                self._reads_at_once = not self._has_drawn
            seed_rng(_CPU, part.collate_seed)
            return self._collate_fn(examples)

    def _read_all(self, indices: list[int]) -> Any:
        return self._dataset.__getitems__(indices) if self._has_getitems else [self._dataset[i] for i in indices]

    def _read_seeded(self, epoch_seed: int, index: int) -> Any:
        seed_rng(_CPU, digest((epoch_seed, index)))
        return self._watched(self._dataset.__getitem__, index)

    def _watched(self, read: Callable[[Any], Any], key: Any) -> Any:
        """`read(key)`, noting whether it draws."""
        if self._has_drawn:
            return read(key)
        before = rng_fingerprint(_CPU)
        result = read(key)
        self._has_drawn = rng_fingerprint(_CPU) != before
        return result


def _unchanged(batch: Tree) -> Tree:
    return batch


class Loader:
    """The batches of `loader`."""

    def __init__(self, dataset: Any, sampler: _Sampler, options: dict[str, Any], *, is_launched: bool) -> None:
        self._sampler, self._is_launched = sampler, is_launched
        reader: Any = _PartReader(dataset, options.pop("collate_fn", default_collate))
        if options.get("num_workers"):
            options["worker_init_fn"] = WorkerSetup(dataset, options.get("worker_init_fn"))
        # It seeds the workers. Without it, a DataLoader would draw from the program's generator.
        generator = torch.Generator().manual_seed(digest((sampler.seed, sampler.start, sampler.part)))
        self._parts = DataLoader(reader, None, sampler=sampler, collate_fn=_unchanged, generator=generator, **options)

    def __len__(self) -> int:
        assert self._sampler.epochs is not None
        return max(0, self._sampler.epochs * self._sampler.batches_per_epoch - self._sampler.start)

    def __iter__(self) -> Iterator[Tree]:
        with holding_back_signals(self._parts):
            parts = iter(self._parts)
        order = repr(self._sampler).removeprefix(type(self._sampler).__name__)
        for number, batch in enumerate(parts, self._sampler.start):
            yield Local(batch, f"batch {number} of fz.loader{order}") if self._is_launched else batch

"""Running a module's own initialisers on tensors that were made on the meta device."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from fzero import torch_private, transformers_private
from fzero.comm import bucketing
from fzero.errors import UsageError, refuse
from fzero.nn.meta_init.ties import HiddenTies, Ties
from fzero.nn.names import named_tensors
from fzero.nn.skeleton import Skeleton
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.runtime.rng import keeping_rng
from fzero.sharding.layout import Layout
from fzero.sharding.offload import Location, Shard, loaded, move_to
from fzero.sharding.sharded import Mark, Sharded, from_shard
from fzero.training.params.placeholder import Placeholder, Source

_CPU = torch.device("cpu")
_UNSET_INTEGER = 111


def run_initialisers(
    root: nn.Module, is_unset: Callable[[Tensor], bool], after: Callable[[nn.Module], None] = lambda module: None
) -> None:
    """Run each module's initialiser, children first as when they were built, and then call `after` on it.

    `is_unset(tensor)` says whether a tensor still awaits its values.
    """
    seen: set[nn.Module] = set()
    configs = {name: c for each in root.modules() for name, c in vars(each).get("peft_config", {}).items()}

    def visit(module: nn.Module, done: bool) -> None:
        if module in seen:
            return
        seen.add(module)
        if not done and transformers_private.is_model(module):
            transformers_private.initialise(module)
            done = True
        for child in module.children():
            visit(child, done)
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if hasattr(module, "reset_lora_parameters"):  # peft, whose adapters must start as no change
            for adapter in {*module.lora_A, *module.lora_embedding_A}:  # type: ignore[misc]
                method = configs[adapter].init_lora_weights if adapter in configs else True
                if method not in (True, False, "gaussian"):
                    raise UsageError(
                        f"init_lora_weights={method!r} needs real weights. Use fz.from_pretrained(adapt=)."
                    )
                module.reset_lora_parameters(adapter, method)  # type: ignore[operator]
        elif not done or any(map(is_unset, own)):
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
        after(module)

    with torch.no_grad():
        visit(root, False)


def unset(like: Tensor) -> Tensor:
    """A tensor in which any element that an initialiser misses will show."""
    blank = torch.nan if like.is_floating_point() or like.is_complex() else _UNSET_INTEGER
    return torch.full(like.shape, blank, dtype=like.dtype, device="cpu")


def is_unset(tensor: Tensor) -> bool:
    """Whether a tensor from `unset` still awaits values: it has a NaN or, for integers, was never written."""
    if tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return torch_private.version(tensor) == 0 and torch.equal(tensor, unset(tensor))


def refuse_unset(names: list[str]) -> None:
    refuse(
        "No initialiser of the module sets these tensors, which are on the meta device",
        names,
        "Give the module that owns each a reset_parameters() method, or build that part on the CPU.",
    )


def initialise_in_place(module: nn.Module, names: Collection[str]) -> None:
    """Give real values to a few of a meta module's tensors, in this process."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name in names:
        old = tensors[name]
        real = unset(old)
        torch.utils.swap_tensors(old, nn.Parameter(real, old.requires_grad) if isinstance(old, nn.Parameter) else real)
    run_initialisers(module, is_unset)
    after = dict(module.named_parameters()) | dict(module.named_buffers())
    refuse_unset([name for name in names if after[name].is_meta or is_unset(after[name])])


def initialise_sharded(
    rank: Rank,
    skeleton: Skeleton,
    outlines: Mapping[str, Tensor],
    targets: Mapping[str, tuple[Layout, Mark]],
    constants: Collection[str],
    *,
    ties: Ties,
    seed: int,
    location: Location,
) -> tuple[dict[str, Sharded], dict[str, Tensor]]:
    """Initialise a meta module on this rank. Returns the `targets`, sharded, and the `constants` as full tensors.

    `outlines` has a meta tensor for each of the module's tensors. Every rank runs every initialiser with one seed,
    so the full tensor is the same on any mesh.
    """
    rank.checker.barrier(
        f"fz.functional on #{digest([(n, x.shape, x.spec) for n, (x, _) in targets.items()]):x}, seed {seed}"
    )
    names = list(targets)
    weights = _WritableWeights(
        rank, names, [outlines[name] for name in names], [targets[name][0] for name in names], location
    )
    lazy = {name: Placeholder(weights, i, outlines[name], _CPU) for i, name in enumerate(names)}
    tensors = {**outlines, **lazy, **{name: unset(outlines[name]) for name in constants}}
    root = skeleton.fill(tensors)[0]
    hidden = HiddenTies(root, ties)
    with keeping_rng(_CPU), torch.device("cpu"):
        torch.default_generator.manual_seed(digest(("initialisers", seed)))
        run_initialisers(
            root,
            lambda x: weights.is_untouched(x.position) if isinstance(x, Placeholder) else is_unset(x),
            hidden.show_to_parents,
        )
        hidden.show_all()
        after = named_tensors(root).all()
        for name in names:
            if after.get(name, lazy[name]) is not lazy[name]:  # it was assigned, and not filled
                lazy[name].copy_(after[name].detach())
    shards = weights.finish()
    refuse_unset(
        [name for name in names if shards[name] is None] + [name for name in constants if is_unset(after[name])]
    )
    leaves = {name: from_shard(rank, shards[name], *targets[name], location) for name in names}  # type: ignore[arg-type]
    return leaves, {name: after[name] for name in constants}


class _WritableWeights(Source):
    """The source of placeholders that may be written to. Only the latest few are full tensors; the rest are shards."""

    writable = True

    def __init__(
        self, rank: Rank, names: list[str], outlines: list[Tensor], layouts: list[Layout], location: Location
    ) -> None:
        self._rank, self._names, self._outlines, self._layouts = rank, names, outlines, layouts
        self._full_tensors: OrderedDict[int, Tensor] = OrderedDict()
        # Made first: shards made between the full tensors would keep the allocator from reusing their memory.
        self._shards: dict[int, Shard] = {p: self._empty_shard(p) for p in range(len(names)) if location is None}
        self._location = location
        self._full_bytes = 0
        self._stored: set[int] = set()
        self._unset: set[int] = set()

    def fetch(self, positions: Collection[int]) -> dict[int, Tensor]:
        with torch_private.plain_operations():
            while self._full_bytes > bucketing.BUCKET_BYTES:
                oldest = next((p for p in self._full_tensors if p not in positions), None)
                if oldest is None:
                    break
                self._keep_shard(oldest)
            for position in sorted(p for p in positions if p not in self._full_tensors):
                self._full_tensors[position] = (
                    self._gather(position) if position in self._stored else unset(self._outlines[position])
                )
                self._full_bytes += self._full_tensors[position].nbytes
        return {position: self._full_tensors[position] for position in positions}

    def is_untouched(self, position: int) -> bool:
        return position not in self._full_tensors and position not in self._stored

    def finish(self) -> dict[str, Shard | None]:
        """This rank's shard of each weight, or None for one that was not fully initialised."""
        for position in [*self._full_tensors, *(p for p, x in enumerate(self._outlines) if not x.numel())]:
            self.fetch([position])
            self._keep_shard(position)
        done = self._stored - self._unset
        return {name: self._shards[p] if p in done else None for p, name in enumerate(self._names)}

    def _keep_shard(self, position: int) -> None:
        """Copy this rank's shard out of a full tensor, and free the rest."""
        full = self._full_tensors.pop(position)
        self._full_bytes -= full.nbytes
        if is_unset(full):
            self._unset.add(position)
        else:
            self._unset.discard(position)
        shard = self._empty_shard(position) if self._location else loaded(self._shards[position])
        shard.copy_(full[self._layouts[position].slices(self._rank.index)])
        self._shards[position] = move_to(self._rank, shard, self._location)
        self._stored.add(position)

    def _empty_shard(self, position: int) -> Tensor:
        shape = self._layouts[position].shard_shape(self._rank.index)
        return torch.empty(shape, dtype=self._outlines[position].dtype, device=self._rank.device)

    def _gather(self, position: int) -> Tensor:
        self._rank.checker.barrier(f"initialising {self._names[position]} again")
        ((_, full),) = bucketing.gather_in_buckets(
            self._rank, {0: self._shards[position]}, {0: self._layouts[position]}
        )
        return full.cpu()

    def outline(self, position: int) -> Tensor:
        return torch.empty_like(self._outlines[position], memory_format=torch.contiguous_format)

    def name(self, position: int) -> str:
        return self._names[position]

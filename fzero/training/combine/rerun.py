"""Running a user's function again, for a check. These runs leave no trace, and have no backward pass."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from fzero import tree as trees
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rng import keeping_rng, seed_rng
from fzero.runtime.serialization.captured import without_side_effects
from fzero.training.algorithm import all_gather_weights
from fzero.training.axes import user_axes
from fzero.training.batch.microbatch import Microbatch
from fzero.training.batch.randomness import python_rng_fingerprint
from fzero.training.batch.split import LocalBatch
from fzero.training.combine.findings import SEQUENCES
from fzero.training.combine.noiseless import Noiseless
from fzero.training.combine.probe import (
    ALONG_TIME,
    SUM,
    TOLERANCE,
    TOLERANCE_IN_16_BITS,
    UNCLEAR,
    Claim,
    Conditions,
    Probe,
)
from fzero.training.combine.tracing import Tracer
from fzero.training.context import StepContext, StepInputs
from fzero.training.module_state.buffers import Buffers
from fzero.training.params.compiling import eagerly
from fzero.tree import Path, Tree

T = TypeVar("T")

# From what the function returned, its rows, the tracer and the buffers: a copy of what is to be checked.
Observe = Callable[[Any, int | None, Tracer, Buffers], Tree]


class Evidence(NamedTuple):
    """What the extra runs showed, on all ranks together."""

    claims: dict[Claim, bool]  # true if some rank found it so, and none found otherwise
    shapes: list[int]  # for each microbatch, a digest of its tensors' shapes apart from the rows
    replayed: list[Tree]  # for each microbatch, what was observed; None if the run failed
    tolerance: float

    def holds(self, path: Path, way: str) -> bool:
        """Whether the value at `path`, as a whole, was seen to combine in this `way`."""
        return self.claims.get(Claim(path, way), False)

    def has_sum(self, path: Path) -> bool:
        """Whether the value at `path`, or one of its terms, was seen to be a sum over the examples."""
        return any(holds and (claim.path, claim.way) == (path, SUM) for claim, holds in self.claims.items())

    def has_tested(self, path: Path) -> bool:
        """Whether some rank could tell if the value at `path` is a sum."""
        return Claim(path, SUM) in self.claims

    def is_clear(self, path: Path) -> bool:
        """Whether the value at `path` and all its terms were tested."""
        return self.has_tested(path) and not self.holds(path, UNCLEAR)


NO_EVIDENCE = Evidence({}, [], [], TOLERANCE)


class Rerun:
    """Runs a user's function again on rows of this rank's choice, and shares what that shows with all ranks."""

    def __init__(self, inputs: StepInputs, title: str, observe: Observe, *, grad_enabled: bool) -> None:
        self._rank, self._context = inputs.rank, StepContext(inputs, title)
        self._fn, self._consts = inputs.objective.fn, inputs.consts
        self._observe, self._grad_enabled = observe, grad_enabled
        self._conditions = Conditions()
        self._sequences: dict[int | None, list[tuple[int, int]]] = {}  # by the rows of the run

    def on_all_ranks(self, experiment: Callable[[], T]) -> list[T]:
        """What `experiment` returns on each rank. Only inside it can the function be run."""
        rank, context = self._rank, self._context
        context.open("to see how its results combine")
        all_gather_weights(context)
        self._buffers = Buffers(rank, context.weights, context.weights.buffers)
        with keeping_rng(rank.device), eagerly(), torch.compiler.set_stance("force_eager"):
            found = experiment()
        return context.close(found)

    def gather_evidence(self, asked: Collection[Path], *, replay: bool) -> Evidence:
        """Probe the largest of each rank's microbatches. With `replay`, also run each of them as it is."""
        grid = self._rank.grid
        everyone = self.on_all_ranks(lambda: self._own_evidence(asked, replay))
        return _merged(self._context.inputs.local_batch, [everyone[group[0]] for group in grid.groups(user_axes(grid))])

    def error_on(self, microbatch: Microbatch) -> str | None:
        """The message of the error that the function raises on `microbatch`, or None if it runs."""
        return self._try(microbatch)[1]

    def _own_evidence(self, asked: Collection[Path], replay: bool) -> Evidence:
        local_batch = self._context.inputs.local_batch
        microbatches = [microbatch for microbatch in local_batch.microbatches if microbatch.rows != 0]
        replayed = [self._run(microbatch) for microbatch in microbatches] if replay else []
        largest = max(microbatches, key=lambda microbatch: microbatch.rows or 0, default=None)
        claims = {}
        if largest and largest.rows:
            claims = Probe(self._run, largest, self._conditions).claims(asked)
            if SEQUENCES in asked and not local_batch.is_ready_made:
                claims[Claim(SEQUENCES, ALONG_TIME)] = self._is_cut_along_time(largest)
        replayed = trees.map_leaves(lambda x: x.cpu() if isinstance(x, torch.Tensor) else x, replayed)
        return Evidence(claims, list(map(_shapes_of, microbatches)), replayed, self._conditions.tolerance)

    def _is_cut_along_time(self, microbatch: Microbatch) -> bool:
        """Whether a layer's sequences get longer with the rows, while there are several and their number stays."""
        assert microbatch.rows
        for rows in (range(microbatch.rows), [*range(microbatch.rows), 0]):
            if len(rows) not in self._sequences:
                self._run(microbatch.only(rows))
        before, after = (self._sequences.get(rows, []) for rows in (microbatch.rows, microbatch.rows + 1))
        return any(
            (length, longer) == (microbatch.rows, microbatch.rows + 1) and count == same > 1
            for (length, count), (longer, same) in zip(before, after, strict=False)
        )

    def _run(self, microbatch: Microbatch) -> Tree:
        """What one run showed; None if the function fails, since it need not work on rows that it was not given."""
        return self._try(microbatch)[0]

    def _try(self, microbatch: Microbatch) -> tuple[Tree, str | None]:
        """What one run showed, or else the message of its error."""
        for mode in (_saving_nothing, torch.enable_grad if self._grad_enabled else torch.no_grad):
            try:
                with mode():
                    return self._run_once(microbatch), None
            except Exception as error:
                if self._rank.checker.must_raise(error):
                    raise
                message = str(error)
        return None, message

    def _run_once(self, microbatch: Microbatch) -> Tree:
        self._buffers.make_fresh_copies()
        seed_rng(self._rank.device, 0)  # so that a random factor is the same for all microbatches
        tracer, noiseless = Tracer(keeps_values=True), Noiseless()

        def watched(*arguments: Any) -> Any:
            with without_side_effects(self._fn, self._consts):
                before = python_rng_fingerprint()
                with noiseless, tracer:
                    returned = self._fn(*arguments)
                self._conditions.has_noise |= noiseless.has_noise_left or python_rng_fingerprint() != before
                return returned

        returned = self._context.weights.call(watched, microbatch.on(self._rank.device))
        if noiseless.used_16_bits:
            self._conditions.tolerance = TOLERANCE_IN_16_BITS
        self._sequences[microbatch.rows] = tracer.sequences
        return self._observe(returned, microbatch.rows, tracer, self._buffers)


@contextlib.contextmanager
def _saving_nothing() -> Iterator[None]:
    """Grad mode that keeps no activation, so that `requires_grad` still shows what depends on the weights."""

    def refuse(saved: None) -> NoReturn:
        raise RuntimeError("nothing was saved for backward")

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse):
        yield


def _shapes_of(microbatch: Microbatch) -> int:
    return digest([tuple(leaf.shape[1:]) for leaf in trees.flatten(microbatch.batch).leaves if hasattr(leaf, "shape")])


def _merged(local_batch: LocalBatch, ranks: list[Evidence]) -> Evidence:
    claims: dict[Claim, bool] = {}
    for evidence in ranks:
        claims |= {claim: holds and claims.get(claim, True) for claim, holds in evidence.claims.items()}
    return Evidence(
        claims,
        local_batch.in_order([evidence.shapes for evidence in ranks]),
        local_batch.in_order([evidence.replayed for evidence in ranks]),
        max(evidence.tolerance for evidence in ranks),
    )

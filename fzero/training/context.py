"""What one rank needs while it runs a user's function over its microbatches, in a step or in a transform."""

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fzero import tree as trees
from fzero.runtime.backend.collective_check import UserCollectives, digest
from fzero.runtime.garbage import collecting_rarely
from fzero.runtime.rank import Rank
from fzero.sharding.sharded import Sharded, identity, require_usable
from fzero.training.axes import batch_axes
from fzero.training.batch.microbatch import Microbatch
from fzero.training.batch.randomness import seed_microbatch
from fzero.training.batch.split import LocalBatch, global_size
from fzero.training.bitwise.arithmetic import fix_arithmetic
from fzero.training.bitwise.ordered_sums import OrderedGradients
from fzero.training.collectives.prefetch import History, Prefetcher
from fzero.training.collectives.zeropp import ZeroPlusPlus
from fzero.training.combine.findings import Findings
from fzero.training.config import Config
from fzero.training.grads.per_example import ExampleGradients
from fzero.training.grads.reduce import GradientReducer
from fzero.training.grads.sums import Gradients
from fzero.training.module_state.watch import BoundModules
from fzero.training.params.compiling import Compilation, prepare_compiler
from fzero.training.params.table import ParamTable, step_leaves, step_table
from fzero.training.params.weights import Weights
from fzero.training.precision import MixedPrecision
from fzero.training.quantize import Quantize
from fzero.training.remat.policy import NO_LAYERS, RematPolicy
from fzero.training.stacked.layers import TableWithLayers
from fzero.tree import Flat

T = TypeVar("T")

_CONST_WITH_ROWS = (
    "An argument after the batch has as many rows as the batch, but such arguments are never split. "
    "If it has a row for each example, put it in the batch: trainer.step(state, (x, y))."
)


class Objective(NamedTuple):
    """A user's function, and how to run it. The program sends this to the ranks with each call."""

    fn: Callable[..., Any]
    config: Config
    trainable: list[int]  # positions in the flattened parameters
    buffer_ways: Mapping[int, str] | None = None  # by position; None if changes to buffers are dropped
    findings: Findings = Findings()
    waits_for_weights: bool = False  # up to stage 2: whether all must arrive before the function starts


class StepInputs(NamedTuple):
    """The arguments of one call, as a rank has them."""

    rank: Rank
    objective: Objective
    params: Flat
    local_batch: LocalBatch
    consts: tuple[Any, ...]
    tangents: Mapping[int, Sharded] = {}  # by the position of their parameter

    @property
    def trained(self) -> Flat:
        """The leaves to which the trainable positions refer: the parameters, and then any consts that train."""
        if max(self.objective.trainable, default=-1) < len(self.params.leaves):
            return self.params
        consts = trees.flatten({"consts": self.consts})
        return trees.listed([*self.params.paths, *consts.paths], [*self.params.leaves, *consts.leaves])

    def training(self, positions: list[int]) -> "StepInputs":
        """The same call, in which the parameters at `positions` require gradients."""
        return self._replace(objective=self.objective._replace(trainable=positions))


class _Ending(NamedTuple):
    """What a rank has seen by the end of its last microbatch."""

    unreduced: dict[int, int]  # the leaves of which it holds a full gradient, each with its reductions so far
    has_collectives: bool
    has_time_first: bool
    has_compiled: bool
    has_layers: bool
    why_kept: str
    whole_stacks: list[str]
    has_changed_attributes: bool
    is_out_of_order: bool


class _History(NamedTuple):
    """What the last call of this kind did, so that this one can start things early. It changes no number."""

    requests: History
    first_used_by_units: set[int]


class StepContext:
    """One run of a function over the batch, from `open` to `close`.

    Between the two, this rank also joins every all-gather and reduce-scatter that another rank asks for. That is why
    ranks may take different branches.
    """

    # Set by `open`.
    rows: int  # of the global batch
    microbatch_count: int  # likewise
    idle_ranks: int
    _rounds: int  # the most microbatches that any rank has
    # Set by `close`, from all ranks together.
    unreduced: list[int]  # the leaves of which some rank still holds a full gradient
    has_collectives: bool  # whether the function called one
    has_time_first: bool  # whether it used a module with batch_first=False
    has_compiled: bool
    why_kept: str  # why `remat=` kept activations that it was asked to drop, if it did
    whole_stacks: list[str]  # the stacked leaves that were used by layer, and yet held whole
    is_out_of_order: bool  # whether a bitwise step has added some gradient out of its turn

    def __init__(self, inputs: StepInputs, title: str, *, per_example: bool = False) -> None:
        """`title` says what is being done with the function, and is the same from step to step.

        With `per_example`, a gradient is exchanged for each example, and none is summed.
        """
        rank, params, config = inputs.rank, inputs.params, inputs.objective.config
        self.rank, self.inputs = rank, inputs
        consts = trees.flatten(inputs.consts)
        tangents = trees.flatten({params.names[p]: tangent for p, tangent in inputs.tangents.items()})
        require_usable(rank, params, "params")
        require_usable(rank, consts, "consts")
        require_usable(rank, tangents, "tangents")
        rank.call_state(MixedPrecision).is_on = config.precision is not None
        prepare_compiler(rank, config.compile)
        rank.call_state(RematPolicy).share = config.remat
        rank.cleanup.enter_context(collecting_rarely())
        fix_arithmetic(rank, config)

        table = TableWithLayers(step_table(rank, config, params, consts, inputs.tangents))
        rank.transport.name_leaves(lambda position: table[position].name)
        self._description = self._describe(title, table, consts, tangents)
        self._history_key = self._key_of_history(title, table)

        history: _History = rank.recall(self._history_key) or _History({}, set())
        self.awaited_on_use = set() if inputs.objective.waits_for_weights else history.first_used_by_units
        if config.bitwise and not inputs.objective.waits_for_weights:
            self.awaited_on_use = set(table)

        # Each of these calls only those before it.
        self._zeropp = ZeroPlusPlus(rank, table, step_leaves(params, consts, inputs.tangents))
        self.gradients = self._new_gradients(per_example)
        self._prefetcher = Prefetcher(rank.checker, self._zeropp, self.gradients, history.requests)
        self.reducer = GradientReducer(self.gradients, self._prefetcher, has_groups=rank.transport.native)
        self.weights = Weights(rank, params, consts, self._zeropp, self._prefetcher, self.reducer)
        rank.cleanup.callback(self._forget)

        self._index = 0  # of the running microbatch
        self._called_collectives = False

    def _describe(self, title: str, table: ParamTable, consts: Flat, tangents: Flat) -> str:
        """Text that must be equal on all ranks."""
        config = self.inputs.objective.config
        text = f"{title} on {identity(self.inputs.params)} and consts {identity(consts)}"
        if tangents.leaves:
            text += f" along {identity(tangents)}"
        if config.precision is not None:
            cast = [position for position, param in table.items() if param.is_cast]
            text += f" in {config.precision.compute}, {config.precision.grads} #{digest(cast):x}"
        if config.hpz or config.quantize != Quantize():
            text += f" with hpz={config.hpz} and {config.quantize}"
        if config.microbatch_size is not None:
            text += f" with microbatch_size={config.microbatch_size} and bitwise={config.bitwise}"
        return text

    def _key_of_history(self, title: str, table: ParamTable) -> Any:
        """A key that is equal for calls that can use one another's prefetch order, which names leaves by position."""
        objective, config = self.inputs.objective, self.inputs.objective.config
        leaves = tuple((position, param.layout, param.compute_dtype) for position, param in table.items())
        options = config.keep_gathered, config.compile, config.offload, config.hpz, config.quantize, config.remat
        order = config.bitwise, objective.findings.holds_gradients
        return title, getattr(objective.fn, "__qualname__", ""), leaves, tuple(objective.trainable), options, order

    def _new_gradients(self, per_example: bool) -> Gradients:
        rank, objective = self.rank, self.inputs.objective
        if objective.config.bitwise:
            holds = objective.findings.holds_gradients
            return OrderedGradients(rank, self._zeropp, objective.trainable, objective.config, holds=holds)
        if not per_example:
            return Gradients(rank, self._zeropp, objective.trainable, objective.config)
        own_rows = [microbatch.rows or 0 for microbatch in self.inputs.local_batch.microbatches]
        everyone = rank.checker.barrier(self._description, own_rows)
        rows = [everyone[peer] for peer in rank.peers(batch_axes(rank.grid))]
        return ExampleGradients(rank, self._zeropp, objective.trainable, objective.config, rows)

    def open(self, description: str) -> None:
        """Wait for the other ranks, which must give the same `description`, and learn the size of the batch."""
        rank = self.rank
        rank.checker.server, rank.checker.level = self._prefetcher, 0
        infos = rank.checker.barrier(f"{self._description}, {description}", self.inputs.local_batch.info)
        self.rows, self.microbatch_count = global_size(rank, self.inputs.local_batch, infos)
        self._rounds = max(info.microbatch_count for info in infos)
        ranks = rank.grid.size(batch_axes(rank.grid))
        self.idle_ranks = max(0, ranks - self.microbatch_count) if self.rows else 0

    def begin_forward(self, index: int, seed: Any) -> None:
        """Start this rank's microbatch number `index`."""
        rank = self.rank
        self._index = index
        self._prefetcher.begin_forward(index)
        self.gradients.make_room_for_forward()
        rank.collectives = UserCollectives(phase=f" in microbatch {index}")
        if self.inputs.local_batch.in_turn:  # as if each microbatch had a rank of its own
            seed_microbatch(rank.device, seed, self.place, 0)
        else:
            seed_microbatch(rank.device, seed, rank.along(batch_axes(rank.grid)), index)

    @property
    def place(self) -> int:
        """The running microbatch's number in the global batch, if the ranks take those in turn."""
        axes = batch_axes(self.rank.grid)
        return self._index * self.rank.grid.size(axes) + self.rank.along(axes)

    def forward(self, fn: Callable[..., Any], microbatch: Microbatch) -> Any:
        """`fn(params, batch, *consts)` for one microbatch."""
        # Dropout's mask and a sum's order follow the strides, which a tensor loses if it travels between processes.
        contiguous = self.inputs.objective.config.microbatch_size is not None
        try:
            result = self.weights.call(fn, microbatch.on(self.rank.device, contiguous=contiguous))
        except (RuntimeError, ValueError, IndexError) as error:
            if self._has_const_with_rows(microbatch) and not self.rank.checker.must_raise(error):
                error.add_note(_CONST_WITH_ROWS)
            raise
        self._called_collectives |= self.rank.collectives.count > 0
        return result

    def _has_const_with_rows(self, microbatch: Microbatch) -> bool:
        """Whether a const looks like a part of the batch, as `y` does in `trainer.step(state, x, y)`."""
        rows = self.inputs.local_batch.info.rows
        consts = trees.flatten(self.inputs.consts).leaves
        return microbatch.rows != rows and any(isinstance(x, Tensor) and x.shape[:1] == (rows,) for x in consts)

    def begin_backward(self, graph: int, weight: float) -> None:
        """Wait for the ranks that are still in this microbatch's forward. `graph` digests what backward will do."""
        if self.inputs.objective.config.bitwise and self.place > 0:  # only the first is in round 0 on every mesh
            weight = 0
        (level,) = struct.unpack("q", struct.pack("d", weight))  # positive floats sort as their bits do
        self._prefetcher.pre_backward(graph, level)

    @property
    def is_last_microbatch(self) -> bool:
        return self._index == len(self.inputs.local_batch.microbatches) - 1

    @property
    def is_last_round(self) -> bool:
        """Whether no rank is expected to run a microbatch after this one."""
        return self.is_last_microbatch and self._index >= self._rounds - 1

    @property
    def unit_weight(self) -> float:
        """The weight by which each microbatch's is divided, since their total is known only at the end.

        It is the largest weight in the first round of microbatches that has any, and all ranks learn it in
        `begin_backward`. Where all microbatches weigh alike, no gradient then needs to be multiplied.
        In a bitwise step it is the first microbatch's.
        """
        return struct.unpack("d", struct.pack("q", self.rank.checker.level))[0] or 1.0

    def close(self, detail: T) -> list[T]:
        """Serve the other ranks until all are done, and return each one's `detail`."""
        rank = self.rank
        self.weights.release()
        modules = rank.call_state(BoundModules)
        watch, reductions = modules.observer, self.gradients.reductions
        ending = _Ending(
            unreduced={p: reductions[p] for p in self.gradients.unreduced(self.inputs.objective.trainable)},
            has_collectives=self._called_collectives,
            has_time_first=modules.has_time_first,
            has_compiled=rank.call_state(Compilation).has_compiled,
            has_layers=rank.call_state(RematPolicy).has_layers,
            why_kept=rank.call_state(RematPolicy).why_kept,
            whole_stacks=self.weights.stacks.held_whole(),
            has_changed_attributes=watch is not None and watch.finish(),
            is_out_of_order=self.gradients.is_out_of_order,
        )
        rank.after_use.close()
        everyone = rank.checker.barrier("the end of its last microbatch", (detail, ending))
        endings = [ending for _, ending in everyone]
        # A rank that served a leaf's reduction while it waited has sent its gradient with that.
        self.unreduced = sorted({p for ending in endings for p, n in ending.unreduced.items() if n == reductions[p]})
        self.has_collectives = any(ending.has_collectives for ending in endings)
        self.has_time_first = any(ending.has_time_first for ending in endings)
        self.has_compiled = any(ending.has_compiled for ending in endings)
        has_layers = any(ending.has_layers for ending in endings)
        self.why_kept = max(ending.why_kept for ending in endings) if has_layers else NO_LAYERS
        self.whole_stacks = sorted({name for ending in endings for name in ending.whole_stacks})
        self.is_out_of_order = any(ending.is_out_of_order for ending in endings)
        if watch is not None:
            watch.needs_check = any(ending.has_changed_attributes for ending in endings)

        rank.checker.server, rank.collectives.phase = None, ""
        self._zeropp.free_secondary()
        rank.remember(self._history_key, _History(self._prefetcher.recorded, self.weights.first_used_by_units))
        return [detail for detail, _ in everyone]

    def _forget(self) -> None:
        """Free the step's memory now, though a traceback or a placeholder that the user kept may refer to this."""
        self.weights.forget()
        self._zeropp.free_secondary()
        vars(self).clear()

"""Simulating a trainer's first two steps. The second prefetches, as all later ones do."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fzero import tree as trees
from fzero.comm.equality import Checksums
from fzero.errors import UsageError
from fzero.runtime.mesh import Mesh, device_type_of, grid_of, run
from fzero.runtime.rank import Rank, on_a_rank
from fzero.runtime.rng import keeping_rng
from fzero.runtime.serialization.captured import CannotRestore, without_side_effects
from fzero.sharding.layout import layout_of
from fzero.sharding.local import Local, without_local
from fzero.sharding.sharded import Sharded, distinct, from_shard, location_of, mark_of, stored
from fzero.sharding.specs import P
from fzero.training import algorithm
from fzero.training.batch.ragged import Microbatches, Rows
from fzero.training.batch.split import LocalBatch, splitter
from fzero.training.bitwise import ordered_sums
from fzero.training.collectives import early_gather, prefetch
from fzero.training.context import Objective, StepInputs
from fzero.training.grads import replicas, sums
from fzero.training.params.table import step_table
from fzero.training.planning import traffic
from fzero.training.planning.devices import operators_of
from fzero.training.planning.ledger import Ledger, Usage
from fzero.training.planning.leftovers import expire
from fzero.training.planning.plan import STEP_KINDS, Plan
from fzero.training.planning.ranks import OFFLOADED, SimulatedRank
from fzero.training.planning.reads import DirectReads
from fzero.training.planning.tensors import CPU, Simulation
from fzero.training.state import State
from fzero.training.update import updater
from fzero.tree import Tree

_NAME = "trainer.plan"
# The innermost of these modules on the stack tells what an allocation is for.
_KINDS = {
    early_gather.__name__: "compute copies",
    prefetch.__name__: "gathered weights",
    sums.__name__: "gradients in flight",
    replicas.__name__: "gradients in flight",
    ordered_sums.__name__: "gradients in flight",
    updater.__name__: "updates",
}

Start = Callable[[Mesh, Tree], tuple[State, Objective]]  # what a trainer makes of some params, on another mesh


def plan_step(
    start: Start, update: updater.Updater, mesh: Mesh, params: Tree, batch: Tree, consts: tuple[Any, ...], loss_fn: Any
) -> Plan:
    """The plan of a trainer's step on `mesh`. This process works alone, and does not use the mesh."""
    if on_a_rank():
        raise UsageError(f"{_NAME} cannot run inside shard_map or a loss_fn. Call it in the main program.")
    config, is_cuda = update.config, device_type_of(mesh) == "cuda"
    local_batch = splitter(_largest_first(batch), mesh, config)(0)
    info = local_batch.info._replace(checksums=Checksums())  # there are no other processes to compare with
    local_batch = local_batch._replace(info=info, compared=())
    planner = _Planner(mesh, update, is_cuda)
    try:
        with _leaving_no_trace(loss_fn, update.optimizer, consts):
            usage = planner.run(start, params, local_batch, without_local(consts))
    finally:
        expire(planner.simulation.hollow_storages)

    table, trainable = planner.table, planner.trainable
    counted = config._replace(microbatches=max(1, local_batch.info.microbatch_count))
    return Plan(
        dict.fromkeys(STEP_KINDS, 0) | usage.at_peak,
        {kind.removeprefix(OFFLOADED): size for kind, size in usage.highest.items() if kind.startswith(OFFLOADED)},
        *traffic.largest_unit(trees.flatten(params), table),
        traffic.bytes_sent(table, trainable, counted),
        f"{traffic.title(trees.flatten(params), table, config, grid_of(mesh))} of {'GPUs' if is_cuda else 'CPUs'}",
        None if local_batch.is_ready_made else local_batch.microbatches[0].rows,
        usage.timeline,
    )


class _Planner:
    """A simulated rank, and what is counted as it runs."""

    def __init__(self, mesh: Mesh, update: updater.Updater, is_cuda: bool) -> None:
        self._grid, self._updater, self._is_cuda = grid_of(mesh), update, is_cuda
        self._ledger = Ledger()
        self.simulation = Simulation(self._ledger, functools.partial(_note_call, self._ledger), is_cuda=is_cuda)

    def run(self, start: Start, params: Tree, local_batch: LocalBatch, consts: tuple[Any, ...]) -> Usage:
        """The memory of the step that holds more."""
        rank = SimulatedRank(self._grid, self.simulation, is_cuda=self._is_cuda)
        with contextlib.ExitStack() as stack:
            stack.callback(rank.close, "the plan was made.")
            self._count_batch(local_batch)
            for context in (self.simulation, DirectReads(self.simulation), operators_of(is_cuda=self._is_cuda)):
                stack.enter_context(context)
            state, objective = start(rank.mesh, run(rank.mesh, _NAME, self._hollow_copy, params, True))
            consts = run(rank.mesh, _NAME, self._hollow_copy, consts, False)
            self._ledger.relabel("consts", _shards_of(consts))

            config = objective.config._replace(compile=False)
            objective = objective._replace(fn=self._marked(objective.fn), config=config)
            objective = objective._replace(waits_for_weights=not config.bitwise)
            self.trainable = objective.trainable
            self.table = step_table(rank, config, trees.flatten(state.params), trees.flatten(()), {})
            # The first, and one that adds to its gradients. Up to stage 1 the last differs too, since it reduces them.
            count = 2 if config.reduces_each_microbatch else 3
            shortened = local_batch._replace(microbatches=local_batch.microbatches[:count])
            usages = []
            for _ in range(2):
                state = run(rank.mesh, _NAME, self._step, objective, state, shortened, consts)
                usages.append(self._ledger.usage(self._is_on_device))
        return max(reversed(usages), key=lambda usage: sum(usage.at_peak.values()))

    def _step(self, rank: Rank, objective: Objective, state: State, batch: LocalBatch, consts: Any) -> State:
        """A step without its checks, which need values and hold less."""
        ledger, params = self._ledger, trees.flatten(state.params)
        ledger.restart()
        ledger.relabel("frozen leaves and buffers", _shards_of(state.params))
        ledger.relabel("master weights", _shards_of([params.leaves[p] for p in objective.trainable]))
        ledger.relabel("optimizer state", _shards_of(state.opt_state))

        inputs = StepInputs(rank, objective, params, batch, consts)
        result, _ = algorithm.forward_backward(inputs, state.step, 1.0, by_labels=True)
        ledger.relabel("gradients", [grad for grad in result.grads.values() if isinstance(grad, Tensor)])
        state, _ = algorithm.clip_and_update(
            rank, self._updater, state, result.grads, scale=result.scale, norm=0.0, buffers=result.buffers
        )
        ledger.relabel("second state", _shards_of(state), was="updates")
        return state

    def _marked(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn`, which tells the simulation while it runs."""

        def loss(*arguments: Any) -> Any:
            self._ledger.relabel("gradients", was="gradients in flight")  # earlier microbatches left them
            self.simulation.in_loss = True
            try:
                return loss_fn(*arguments)
            finally:
                self.simulation.in_loss = False

        return loss

    def _hollow_copy(self, rank: Rank, tree: Tree, shards_plain: bool) -> Tree:
        """`tree` on the simulated rank. Of the weights, only a plain scalar buffer such as a count keeps its value."""
        flat, copies = trees.flatten(tree), {}
        for position in dict.fromkeys(flat.first_places):
            leaf = flat.leaves[position]
            if isinstance(leaf, Sharded) or (shards_plain and isinstance(leaf, Tensor)):
                spec = leaf.spec if isinstance(leaf, Sharded) else P()
                layout = layout_of(leaf.shape, spec, rank.grid)
                is_count = isinstance(leaf, nn.Buffer) and not leaf.ndim
                shard: Any = leaf if is_count else self.simulation.hollow(layout.shard_shape(0), leaf.dtype)
                shard = shard.detach().to(CPU, copy=True)
                copies[position] = from_shard(rank, shard, layout, mark_of(leaf), location_of(leaf))
        return flat.replacing(copies)

    def _count_batch(self, local_batch: LocalBatch) -> None:
        """Count a rank's rows if its device is the host, and never the global batch of which they are views."""
        tensors = [x for each in local_batch.microbatches for x in _tensors_in(each.batch) if x.is_cpu]
        for tensor in tensors:
            if tensor.layout == torch.strided and tensor not in self._ledger:
                self._ledger.hold(tensor.untyped_storage(), 0, "activations")
        self._ledger.hold(self, 0 if self._is_cuda else sum(tensor.nbytes for tensor in tensors), "activations")

    def _is_on_device(self, kind: str) -> bool:
        return not kind.startswith(OFFLOADED) or (kind == f"{OFFLOADED}cpu" and not self._is_cuda)


def _note_call(ledger: Ledger, operands: list[Tensor]) -> str:
    """The kind of what the running operator allocates. If it adds up gradients, that shows what its operands are."""
    frame: Any = sys._getframe(1)
    while frame is not None and (kind := _KINDS.get(frame.f_globals.get("__name__"))) is None:
        frame = frame.f_back
    if kind == "gradients in flight":
        ledger.relabel(kind, operands, was="activations")
    return kind or "activations"


@contextlib.contextmanager
def _leaving_no_trace(*roots: Any) -> Iterator[None]:
    """Undo what the block does to random numbers and to the Python state that `roots` reach. Compile nothing."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_rng(CPU))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            stack.enter_context(without_side_effects(*roots))
        except CannotRestore as error:
            raise UsageError(f"{_NAME} runs the loss, and must undo what that does, but {error}") from None
        yield


def _largest_first(batch: Tree) -> Tree:
    """The batch, with any ready-made microbatches in an order that gives rank 0 the largest."""
    if isinstance(batch, Local):
        return Local(_largest_first(batch.value))
    if not isinstance(batch, Microbatches):
        return batch
    return Microbatches(sorted(batch.entries, key=lambda entry: -sum(x.numel() for x in _tensors_in(entry))))


def _tensors_in(batch: Tree) -> Iterator[Tensor]:
    for leaf in trees.flatten(batch).leaves:
        if isinstance(leaf, Rows):
            yield from _tensors_in(leaf.entries)
        elif isinstance(leaf, Tensor):
            yield leaf


def _shards_of(tree: Tree) -> list[Tensor]:
    """Those of a tree's shards that are on the device."""
    return [shard for shard in map(stored, distinct(trees.flatten(tree)).values()) if isinstance(shard, Tensor)]

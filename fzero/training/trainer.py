"""`zero`: from a loss for one device to a pure step over sharded state."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fzero import rules
from fzero import tree as trees
from fzero.comm.equality import compare_consts
from fzero.comm.placement import place, refuse_transform
from fzero.errors import RankError, UsageError, refuse, require_callable, require_int
from fzero.optim.torch_optim.adapter import evaluating
from fzero.optim.transform import Transform, require_transform
from fzero.runtime import signals
from fzero.runtime.mesh import Mesh, grid_of, own_rank, run
from fzero.sharding.local import without_local
from fzero.sharding.sharded import Sharded, distinct
from fzero.training import steps
from fzero.training.batch.split import splitter
from fzero.training.combine.findings import Findings
from fzero.training.config import Config, config_from
from fzero.training.context import Objective
from fzero.training.grads.diagnostics import Diagnostics
from fzero.training.module_state.buffers import buffer_rules_from, buffer_ways
from fzero.training.offload import Offload
from fzero.training.params import placing
from fzero.training.params.placeholder import needed_memory
from fzero.training.planning.plan import Plan
from fzero.training.planning.step import plan_step
from fzero.training.precision import Precision
from fzero.training.quantize import Quantize
from fzero.training.state import Metrics, State
from fzero.training.update.opt_state import ExpectedState, expected_state, state_specs
from fzero.training.update.updater import Updater
from fzero.tree import Flat, Tree

T = TypeVar("T")


def zero(
    loss_fn: Callable[..., Any],
    optimizer: Transform,
    mesh: Mesh,
    *,
    stage: int = 3,
    specs: Tree = None,
    microbatches: int | None = None,
    microbatch_size: int | None = None,
    bitwise: bool = False,
    clip_norm: float | None = None,
    frozen: rules.Selector = None,
    buffers: Mapping[str, str] | None = None,
    precision: str | Precision | None = None,
    offload: str | Offload | None = None,
    compile: bool = False,
    donate: bool = False,
    seed: int = 0,
    keep_gathered: float = 0,
    hpz: bool = False,
    quantize: Quantize | None = None,
    remat: bool | float = False,
) -> "Trainer":
    """A trainer whose steps are those of `optimizer` on `loss_fn(params, batch, *consts)` for the whole batch.

    The batch is cut by row into microbatches. The loss is their mean, weighted by `Loss.weight`, or by the labels of a
    mean cross-entropy, or by their rows; or it is their total, if it is a `Sum`. A loss for which that is seen to
    differ from the whole batch's, such as a bare sum, is refused.

    Args:
        stage: 0 replicates everything; 1 shards the master weights and the optimizer's state; 2 also the
            gradients; 3 also the weights that `loss_fn` computes with.
        specs: where each leaf lives, as a prefix of the parameters. The default is `partition`'s.
        microbatches: how many each rank cuts its rows into, accumulating their gradients. The default is 1.
        microbatch_size: cut the global batch into microbatches of this many rows instead, and seed each by its place.
            Dropout and BatchNorm then give the same result on any mesh.
        bitwise: with `microbatch_size`, give the same bits on any mesh and at any stage, for one kind of hardware
            and one build of torch.
        clip_norm: the largest global norm of the gradient, as in `torch.nn.utils.clip_grad_norm_`.
        frozen: leaves that do not train: globs on the dotted path, or `f(path, leaf) -> bool`, which
            is shown a meta tensor.
        buffers: how buffers combine over the ranks, by glob: "sum" adds up their changes, as a count needs. The others
            are "min", "max" and the default, "mean".
        precision: "bf16", "fp16" or a `Precision`: compute in 16 bits, from master weights in float32.
        offload: "cpu" or an `Offload`: keep the state in host memory or in a folder, and stream it through.
        compile: run a module's repeated layers, and functions wrapped in `gathered`, through `torch.compile`.
        donate: let a step reuse the memory of the state that it is given, which then raises if it is used.
        seed: with the step and the microbatch, it seeds torch's, NumPy's and Python's generators inside `loss_fn`.
        keep_gathered: bytes a rank may spend on keeping gathered weights after use, so that backward and later
            microbatches need not gather them again. With `math.inf`, stage 3 gathers each weight once a step.
        hpz: on a `Mesh(replica=hosts, data=ranks_each)`, shard over all ranks and not only within a host. Each weight
            then crosses the hosts once a step, and is gathered again inside each.
        quantize: a `Quantize`: send weights or gradients as small integers, for an approximate result.
        remat: activation checkpointing: keep only the inputs of each layer, and run it again in backward. A fraction
            does so for that share of the layers. They are a module's blocks, and functions wrapped in `gathered`.

    >>> trainer = fz.zero(lambda w, x: (w - x).square().mean(), fz.optim.sgd(0.5), mesh)
    >>> state, metrics = trainer.step(trainer.init(torch.zeros(2)), torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    >>> metrics.loss, fz.unshard(state.params)
    (12.5, tensor([1., 2.]))
    """
    require_callable("loss_fn", loss_fn)
    require_transform("optimizer", optimizer)
    config = config_from(
        stage=stage,
        microbatches=microbatches,
        microbatch_size=microbatch_size,
        bitwise=bitwise,
        clip_norm=clip_norm,
        precision=precision,
        offload=offload,
        compile=compile,
        donate=donate,
        seed=seed,
        keep_gathered=keep_gathered,
        hpz=hpz,
        quantize=quantize,
        remat=remat,
    )
    config.require_axes(grid_of(mesh))
    return Trainer(loss_fn, optimizer, mesh, config, specs=specs, frozen=frozen, buffers=buffers)


class Trainer:
    """Made by `zero`. It holds the hyperparameters and no state: every method is a pure function."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Transform,
        mesh: Mesh,
        config: Config,
        *,
        specs: Tree,
        frozen: rules.Selector,
        buffers: Mapping[str, str] | None,
    ) -> None:
        self._loss_fn, self._mesh, self._config = loss_fn, mesh, config
        self._updater = Updater(optimizer, config)
        self._specs = specs
        self._frozen = rules.rule_from("frozen", frozen)
        self._buffer_rules = buffer_rules_from(buffers)
        self._diagnostics, self._findings = Diagnostics(), Findings()
        self._waits_for_weights = False
        self._probed: tuple[Any, ExpectedState] | None = None
        self._latest: tuple[Any, Objective] | None = None  # what the last step returned needs no checking

    def __repr__(self) -> str:
        name = getattr(self._loss_fn, "__name__", "a loss")
        return f"Trainer({name}, stage={self._config.stage}, {self._mesh!r})"

    def init(self, params: Tree, *, donate: bool = False) -> State:
        """The state at step 0, from plain or sharded `params`. It copies them; `donate` uses up sharded ones."""
        refuse_transform("trainer.init")
        given = trees.flatten(params)
        trainable = placing.trainable_positions(given, self._frozen)
        named = {given.names[position]: given.leaves[position] for position in trainable}
        placing.refuse_hooks(named)
        placing.refuse_half_ties(named)
        self._expected(given, trainable)
        buffer_ways(given, self._buffer_rules)
        if (precision := self._config.precision) is not None:
            rules.require_matches("keep_fp32", precision.keep_fp32, given.names)
        placed = self._place_params(given, trainable, "trainer.init")
        donated = list(distinct(given).values()) if donate else []
        arguments = self._updater, placed, trainable
        with signals.held(donates=donate):
            return run(self._mesh, "trainer.init", steps.init, *arguments, donated, less_memory=self._less_memory)

    def adopt(self, state: State) -> State:
        """Take over a state from a trainer whose `frozen` was different, as in gradual unfreezing.

        The step, the schedule and the moments of the leaves that still train are kept. A leaf that begins to train
        starts fresh, as it does in torch.optim. The given state stays usable.

        >>> def trainer_with(frozen):
        ...     return fz.zero(lambda w, x: (w["body"] * w["head"]).sum(), fz.optim.adamw(), mesh, frozen=frozen)
        >>> first, second = trainer_with("body"), trainer_with(None)
        >>> state, _ = first.step(first.init({"body": torch.ones(2), "head": torch.ones(2)}), torch.ones(2))
        >>> second.step(second.adopt(state), torch.ones(2))[0].step
        2
        """
        state = _checked_state(state, "trainer.adopt")
        given = trees.flatten(state.params)
        trainable = placing.trainable_positions(given, self._frozen)
        placed = state._replace(params=self._place_params(given, trainable, "trainer.adopt"))
        arguments = self._updater, placed, trainable
        adopted = run(self._mesh, "trainer.adopt", steps.adopt, *arguments, less_memory=self._less_memory)
        return self._prepare(adopted, "trainer.adopt")[0]

    def step(self, state: State, batch: Tree, *consts: Any) -> tuple[State, Metrics]:
        """One update on the global `batch`. `consts` reach the loss_fn whole, and get no gradient."""
        with signals.held(donates=self._config.donate):
            state, objective = self._prepare(state, "trainer.step")
            arguments = self._updater, state, prepare_consts(consts, self._mesh)
            result = self._run_loss("trainer.step", steps.step, batch, objective, *arguments)
            state, metrics, stats, self._findings = result
            if not callable(self._frozen):  # which may answer otherwise next time
                self._latest = self._fingerprint(state), objective
            self._diagnostics.note(stats, state, skipped=metrics.skipped)
            return state, metrics

    def gradients(self, state: State, batch: Tree, *consts: Any) -> tuple[State, Metrics, Tree]:
        """The first half of a step: the state with its buffers updated, and the sharded, unclipped gradients.

        They have the structure of the parameters, with None for frozen leaves and buffers.
        """
        state, objective = self._prepare(state, "trainer.gradients")
        arguments = state, prepare_consts(consts, self._mesh)
        result = self._run_loss("trainer.gradients", steps.gradients, batch, objective, *arguments)
        state, metrics, grads, stats, self._findings = result
        self._diagnostics.note(stats, state)
        return state, metrics, grads

    def apply_gradients(self, state: State, grads: Tree) -> tuple[State, Metrics]:
        """The second half of a step: clip `grads`, which may be plain or sharded, and update."""
        name = "trainer.apply_gradients"
        state, objective = self._prepare(state, name)
        params, complaint = trees.flatten(state.params), "grads do not match state.params"
        location = self._config.offload.optimizer
        placed = placing.place_like(
            params, objective.trainable, grads, self._mesh, name=name, complaint=complaint, location=location
        )
        arguments = self._updater, state, placed, objective.trainable
        with signals.held(donates=self._config.donate):
            state, metrics, stats = run(
                self._mesh, name, steps.apply_gradients, *arguments, less_memory=self._less_memory
            )
            self._diagnostics.note(stats, state, measured=False, skipped=metrics.skipped)
            return state, metrics

    def eval_params(self, state: State) -> Tree:
        """The weights to evaluate or to publish, for a schedule-free optimizer: those that its `eval()` gives.

        `state.params` has the weights at which it takes its gradients. The state stays as it is.
        """
        state, objective = self._prepare(state, "trainer.eval_params")
        updater = Updater(evaluating(self._updater.optimizer), self._config._replace(donate=False))
        return run(self._mesh, "trainer.eval_params", steps.eval_params, updater, state, objective.trainable)

    def plan(self, params: Tree, batch: Tree, *consts: Any) -> Plan:
        """Will it fit? The most that a rank holds during a step on `batch`, by kind, without taking that memory.

        It runs the step in this process, on tensors that have no values. `params` may be meta tensors, and the mesh may
        be `Mesh.abstract`. A loss that branches on values that come from the weights is refused.

        >>> trainer = fz.zero(lambda w, x: (x @ w).tanh().mean(), fz.optim.adamw(), mesh, donate=True)
        >>> plan = trainer.plan(torch.empty(1000, 1000, device="meta"), torch.ones(20_000, 1000))
        >>> plan.bytes_by_kind["optimizer state"], round(plan.peak_bytes, -7)
        (4000000, 210000000)
        """
        if isinstance(params, State):
            raise UsageError("trainer.plan takes the params, not a state. Pass state.params.")
        return plan_step(self._start_on, self._updater, self._mesh, params, batch, consts, self._loss_fn)

    def _start_on(self, mesh: Mesh, params: Tree) -> tuple[State, Objective]:
        """The first state and the objective that this trainer would have on another mesh."""
        twin = copy.copy(self)
        twin._mesh, twin._latest = mesh, None
        return twin._prepare(twin.init(params, donate=True), "trainer.plan")

    def _run_loss(self, name: str, fn: Callable[..., T], batch: Tree, objective: Objective, *arguments: Any) -> T:
        """Call `fn(rank, local_batch, objective, *arguments)` on every rank.

        Up to stage 2 a loss may read any weight's memory. If it finds one that is still on its way, the call starts
        again, and from then on waits for all weights first.
        """
        local_batch = splitter(batch, self._mesh, self._config)
        while True:
            objective = objective._replace(waits_for_weights=self._waits_for_weights)
            try:
                return run(self._mesh, name, fn, objective, *arguments, own=local_batch, less_memory=self._less_memory)
            except (RankError, UsageError) as error:
                if self._config.stage == 3 or self._waits_for_weights or not needed_memory(error):
                    raise
            self._waits_for_weights = True

    def _less_memory(self) -> str:
        """The options that would help, among those that this trainer does not use yet."""
        config = self._config
        size = config.microbatch_size
        options = {
            f"microbatches={2 * config.microbatches}": size is None,
            "a smaller microbatch_size": size is not None and size > 1,
            "remat=True": config.remat < 1,
            "donate=True": not self._config.donate,
            "stage=3": config.stage < 3,
            "keep_gathered=0": config.keep_gathered > 0,
            'precision="bf16"': config.precision is None,
            'offload="cpu" or a fz.Offload folder': self._config.offload.optimizer is None,
        }
        unused = ", ".join(option for option, helps in options.items() if helps)
        return f"To use less memory, try fz.zero's {unused}. trainer.plan shows what each saves."

    def _prepare(self, state: State, name: str) -> tuple[State, Objective]:
        """Check a state, and move whatever is not in this trainer's layout."""
        state = _checked_state(state, name)
        if self._latest is not None and self._latest[0] == self._fingerprint(state):
            return state, self._latest[1]._replace(findings=self._findings)
        given = trees.flatten(state.params)
        trainable = placing.trainable_positions(given, self._frozen)
        params, opt_state = self._place_params(given, trainable, name), trees.flatten(state.opt_state)
        placed = {position: leaf.spec for position, leaf in distinct(trees.flatten(params)).items()}
        specs = state_specs(opt_state, self._expected(given, trainable), given, placed, self._config)
        refuse(
            "With precision=, the master weights must be float32, but these are not",
            [given.names[p] for p in trainable if self._config.precision and given.leaves[p].dtype.itemsize < 4],
            "Make the state with this trainer's init, or with its adopt.",
        )
        placed_state = place(opt_state, specs, self._mesh, name, location=self._config.offload.optimizer)
        ways = buffer_ways(given, self._buffer_rules)
        objective = Objective(self._loss_fn, self._config, trainable, ways, self._findings)
        return state._replace(params=params, opt_state=placed_state), objective

    def _fingerprint(self, state: State) -> Any:
        """Equal only for the same sharded leaves in the same places. It keeps none of them alive."""
        flat = trees.flatten((state.params, state.opt_state))
        keys = [x._key if isinstance(x, Sharded) and x.mesh is self._mesh else type(x) for x in flat.leaves]
        others = {key for key in keys if type(key) is not tuple}
        return (flat.structure, keys) if others <= {int, float, bool, str} else object()

    def _place_params(self, params: Flat, trainable: list[int], name: str) -> Tree:
        specs = placing.param_specs(params, self._specs, self._config, grid_of(self._mesh))
        placed = place(params, specs, self._mesh, name, location=self._config.locations(specs, trainable))
        if not specs:
            raise UsageError(f"{name} found no tensor in params. For a module, use fz.functional(module).")
        return placed

    def _expected(self, params: Flat, trainable: list[int]) -> ExpectedState:
        kind = params.structure, [(p, params.leaves[p].shape, params.leaves[p].dtype) for p in trainable]
        if self._probed is None or self._probed[0] != kind:
            self._probed = kind, expected_state(self._updater.optimizer, params, trainable)
        return self._probed[1]


def _checked_state(state: State, name: str) -> State:
    refuse_transform(name)
    if not isinstance(state, State):
        raise UsageError(f"{name} takes the state from trainer.init(params), not a {type(state).__name__}.")
    return state._replace(step=require_int("state.step", state.step, 0))


def prepare_consts(consts: tuple[Any, ...], mesh: Mesh) -> tuple[Any, ...]:
    if mesh.process_count > 1 and (rank := own_rank(mesh)) is not None:
        compare_consts(rank, consts)
    consts = without_local(consts)
    flat = trees.flatten(consts)
    placing.require_gatherable(flat, {p: leaf.spec for p, leaf in distinct(flat).items()}, grid_of(mesh))
    return consts

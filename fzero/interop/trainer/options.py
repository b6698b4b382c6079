"""What `zero=` and the TrainingArguments ask for together. Whatever cannot be honoured is refused by name."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fzero.errors import UsageError, refuse
from fzero.interop.deepspeed.arguments import options_from
from fzero.interop.deepspeed.auto import Auto
from fzero.interop.deepspeed.keys import ALIASES, BLOCKS, KEYS
from fzero.interop.deepspeed.optimizers import recipe_from, scheduler_from
from fzero.interop.deepspeed.reading import read_config
from fzero.interop.deepspeed.settings import Settings, closest
from fzero.optim.combine import chain
from fzero.optim.schedules import Rate, Schedule
from fzero.optim.transform import Transform
from fzero.runtime.launch.env import read_launch
from fzero.runtime.mesh import Mesh, grid_of, is_open, mesh_of_this_process, own_rank
from fzero.sharding.offload import Location
from fzero.training.axes import user_axes
from fzero.training.offload import offload_from
from fzero.training.precision import precision_from
from fzero.training.trainer import zero

_OPTIONS = list(inspect.signature(zero).parameters)[1:]
_NOT_OPTIONS = {
    "optimizer": "give the Trainer optim=, optimizers= or optimizer_cls_and_kwargs=",
    "microbatch_size": "a Trainer's loader makes the microbatches, so use per_device_train_batch_size",
    "bitwise": "a Trainer's microbatches depend on the number of processes, so use fz.zero and fz.loader",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adafactor", "adagrad", "rmsprop")

# For each argument: whether its value cannot be honoured, and what to do.
_REFUSED: dict[str, tuple[Callable[[Any], Any], str]] = {
    "deepspeed": (
        lambda args: args.deepspeed or args.deepspeed_plugin,
        "it starts DeepSpeed itself. Pass the config as the trainer's zero=, and launch with torchrun",
    ),
    "fsdp": (lambda args: args.fsdp, "zero= takes its place"),
    "parallelism_config": (lambda args: args.parallelism_config, "only data parallelism is supported"),
    "mixed_precision": (lambda args: args.mixed_precision not in ("no", "fp16", "bf16"), "use bf16 or fp16"),
    "optim": (
        lambda args: args.optim not in _OPTIMIZERS,
        f"use one of {', '.join(_OPTIMIZERS)}, or optimizer_cls_and_kwargs. The state is sharded, and can be offloaded",
    ),
    "torch_compile_backend": (
        lambda args: args.torch_compile_backend not in (None, "inductor"),
        "layers are compiled by the default backend",
    ),
    "torch_compile_mode": (
        lambda args: args.torch_compile_mode not in (None, "default"),
        "layers are compiled in the default mode",
    ),
    "debug": (lambda args: "underflow_overflow" in args.debug, "its hooks do not know the modules that a step binds"),
    "save_on_each_node": (
        lambda args: args.save_on_each_node,
        "each rank saves its own shards, so output_dir must be shared by all hosts",
    ),
    "enable_jit_checkpoint": (
        lambda args: args.enable_jit_checkpoint and args.world_size > 1,
        "each process would save by its own timer, and all must save together. Use fz.Preemption in a callback",
    ),
    "activation_offloading": (
        lambda args: getattr(args, "activation_offloading", False),
        'use activation_checkpointing_kwargs={"offload": True}',
    ),
}

# The arguments that each key of a config stands for.
_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": ["per_device_train_batch_size"],
    "gradient_accumulation_steps": ["gradient_accumulation_steps"],
    "gradient_clipping": ["max_grad_norm"],
    "optimizer.params.lr": ["learning_rate"],
    "optimizer.params.betas": ["adam_beta1", "adam_beta2"],
    "optimizer.params.eps": ["adam_epsilon"],
    "optimizer.params.weight_decay": ["weight_decay"],
    "scheduler.params.warmup_max_lr": ["learning_rate"],
    "scheduler.params.warmup_num_steps": ["warmup_steps"],
    "scheduler.params.total_num_steps": ["max_steps"],
    "fp16.enabled": ["fp16"],
    "bf16.enabled": ["bf16"],
}
_BATCH_KEYS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# The values of `optim` and `lr_scheduler_type` that ask for what a config's type does.
_SAME_KIND = {
    "optim": {"adamw": ["adamw_torch"], "adam": ["adamw_torch"], "sgd": ["sgd"]},
    "lr_scheduler_type": {"warmuplr": ["constant", "constant_with_warmup"], "warmupcosinelr": ["cosine"]},
}


class Resolved(NamedTuple):
    """`fz.zero`'s options, and a config's optimizer and scheduler if it has them."""

    options: dict[str, Any]
    recipe: Callable[[Rate], Transform] | None = None
    lr: float = 0.0  # of the recipe, unless there is a schedule
    schedule: Callable[[float], Schedule] | None = None  # takes a parameter group's own rate


class ZeroArgument:
    """The value of `zero=`: a DeepSpeed config, or `fz.zero`'s options."""

    def __init__(self, given: Any, timeout: float) -> None:
        self._timeout = timeout
        self._options: dict[str, Any] = {}
        self._config: Mapping[str, Any] | None = None
        if _is_config(given):
            self._name, config = read_config(given)
            self._config = dict.fromkeys([*_BATCH_KEYS, "gradient_clipping"], "auto") | dict(config)
        elif given is None or isinstance(given, Mapping):
            self._options = dict(given or {})
            problems = [f"{name}: {fix}" for name, fix in _NOT_OPTIONS.items() if name in self._options]
            for name in self._options.keys() - {*_OPTIONS, *_NOT_OPTIONS}:
                guess = closest(str(name), _OPTIONS)
                problems.append(f"{name}: fz.zero has no such option{f'. Did you mean {guess}?' if guess else ''}")
            refuse("zero= has options that a Trainer cannot take", problems, "Correct or remove each.")
        else:
            raise UsageError(
                f"zero must be the path of a DeepSpeed config or a dict of fz.zero's options, not {given!r}."
            )

    @functools.cached_property
    def mesh(self) -> Mesh:
        """A mesh of the Trainer's processes."""
        from accelerate import PartialState

        state, launch = PartialState(), read_launch(os.environ)
        if launch is not None and launch.world_size != state.num_processes:
            raise UsageError(
                f"{launch.world_size} processes were launched, but the Trainer sees {state.num_processes}, so each "
                "would train alone. Without GPUs, set use_cpu=True in the TrainingArguments."
            )
        if state.device.type not in ("cpu", "cuda"):
            raise UsageError(f"fzero runs on CUDA and CPUs, not on {state.device.type}. Set use_cpu=True.")
        if (mesh := self._options.get("mesh")) is None:
            return _shared_mesh(state.num_processes, self._group_size(state.num_processes), state.device, self._timeout)
        if user_axes(grid_of(mesh)) or own_rank(mesh) is None:
            raise UsageError("zero='s mesh must be of launched processes, and have no axes but replica and data.")
        return mesh

    def _group_size(self, ranks: int) -> int:
        """The size of the data axis, which hpZ or MiCS may set."""
        settings = Settings(self._config or {}, Auto(None))
        keys = "zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size"
        return next((size for size in map(settings.get, keys) if size > 1 and ranks % size == 0), ranks)

    @functools.cached_property
    def location(self) -> Location:
        """Where the weights live. A model that is given by name needs this before the arguments are known."""
        if self._config is None:
            return offload_from(self._options.get("offload")).params
        return offload_from(options_from(Settings(self._config, Auto(None)), grid_of(self.mesh))["offload"]).params

    def resolve(self, args: Any, max_steps: int | None = None) -> Resolved:
        """Put this together with the TrainingArguments. `max_steps` is known only once training starts."""
        require_honoured(args)
        resolved = Resolved(self._from_options(args)) if self._config is None else self._from_config(args, max_steps)
        options = {"seed": args.seed, "compile": args.torch_compile, "donate": True} | resolved.options
        # The Trainer's loader makes the microbatches.
        options = {name: value for name, value in options.items() if name not in ("mesh", "microbatches")}
        zero(lambda params, batch: None, chain(), self.mesh, **options)  # which checks them now
        return resolved._replace(options=options)

    def _from_options(self, args: Any) -> dict[str, Any]:
        asked = None if args.mixed_precision == "no" else args.mixed_precision
        clip_norm = args.max_grad_norm if args.max_grad_norm > 0 else None
        options = {"clip_norm": clip_norm, "precision": asked} | self._options
        dtypes = [getattr(precision_from(each), "compute", None) for each in (asked, options["precision"])]
        steps = args.gradient_accumulation_steps
        conflicts = {
            "clip_norm and max_grad_norm": options["clip_norm"] != clip_norm and _is_set(args, "max_grad_norm"),
            f"precision and {asked}": asked is not None and dtypes[0] != dtypes[1],
            "microbatches and gradient_accumulation_steps": options.get("microbatches", steps) != steps,
            "compile and torch_compile": args.torch_compile and not options.get("compile", True),
        }
        refuse(
            "zero= and the TrainingArguments disagree on",
            [names for names, differ in conflicts.items() if differ],
            "Set each in the TrainingArguments only.",
        )
        return options

    def _from_config(self, args: Any, max_steps: int | None) -> Resolved:
        assert self._config is not None
        precisions = {name: args.mixed_precision == name for name in ("fp16", "bf16")}  # `accelerate launch` may set it
        settings = Settings(self._config, Auto(vars(args) | precisions | {"max_steps": max_steps or 1}))
        resolved = Resolved(dict(options_from(settings, grid_of(self.mesh))))
        if not settings.within("optimizer"):
            resolved = resolved._replace(schedule=scheduler_from(settings))
        elif (found := recipe_from(settings)) is not None:
            recipe, rate = found
            own: dict[str, Any] = {"schedule": lambda lr: rate} if callable(rate) else {"lr": rate}
            resolved = resolved._replace(recipe=recipe, **own)
        problems = [*settings.problems.values(), *_unused_arguments(settings, args, knows_steps=max_steps is not None)]
        fix = 'Correct or remove each. "auto" takes the value from the TrainingArguments.'
        refuse(f"{self._name} cannot be used with these TrainingArguments", problems, fix)
        return resolved


def require_honoured(args: Any) -> None:
    """Refuse the arguments that cannot be honoured, whatever `zero=` is."""
    problems = [f"{name}: {fix}" for name, (is_refused, fix) in _REFUSED.items() if is_refused(args)]
    if args.n_gpu > 1:
        problems.append(f"n_gpu: one process sees {args.n_gpu} GPUs. Use torchrun, or CUDA_VISIBLE_DEVICES for one")
    refuse("fz.with_zero cannot honour these arguments", problems, "docs/trainer.md lists them.")


def _unused_arguments(settings: Settings, args: Any, knows_steps: bool) -> list[str]:
    """The arguments that the config overrules. One that is left at its default gives way, unless it sizes the batch."""
    problems = [
        f"{key} is {value}, but {name} is {getattr(args, name)}"
        for key, value in settings.overruled.items()
        for name in _ARGUMENTS[key]
        if (key in _BATCH_KEYS or _is_set(args, name)) and (knows_steps or not key.endswith("_num_steps"))
    ]
    replaced = {"optimizer": ["optim", "optim_args"], "scheduler": ["lr_scheduler_type", "lr_scheduler_kwargs"]}
    for block, names in replaced.items():
        kind = settings.get(f"{block}.type")
        problems += [
            f"{block}.type is {kind}, so {name} would have no effect"
            for name in names
            if kind
            and _is_set(args, name)
            and getattr(args, name) not in _SAME_KIND.get(name, {}).get(kind.lower(), [])
        ]
    return problems


def _is_set(args: Any, name: str) -> bool:
    """Whether an argument differs from its default."""
    default = next(field.default for field in dataclasses.fields(args) if field.name == name)
    return getattr(args, name) != default and bool(getattr(args, name) or default)


def _is_config(given: Any) -> bool:
    """Whether this is a DeepSpeed config. Where an option of `fz.zero` has a key's name, the key is a block."""
    if not isinstance(given, Mapping):
        return isinstance(given, str | os.PathLike)
    known = {*KEYS, *BLOCKS, *ALIASES}
    return any(key in known and (key not in _OPTIONS or isinstance(value, Mapping)) for key, value in given.items())


_meshes: dict[Any, Mesh] = {}


def _shared_mesh(ranks: int, group_size: int, device: Any, timeout: float) -> Mesh:
    """A mesh that lasts, since a model outlives its trainer, and may be given to the next one."""
    key = ranks, group_size, device
    if key not in _meshes or not is_open(_meshes[key]):
        axes = {"data": ranks} if group_size == ranks else {"replica": ranks // group_size, "data": group_size}
        _meshes[key] = mesh_of_this_process(device) if ranks == 1 else Mesh(device=device, timeout=timeout, **axes)
    return _meshes[key]

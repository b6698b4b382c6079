"""Where fzero meets the Trainer. Every private name of transformers' Trainer, TRL and accelerate in use is here.

tests/interop/test_trainer.py runs each, against the stock trainers.
"""

import contextlib
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from packaging.version import Version
from torch import nn

from fzero.errors import UsageError, refuse
from fzero.interop.trainer import files
from fzero.interop.trainer.engine import Engine, replaced
from fzero.interop.trainer.optimizers import ConfigOptimizer, ConfigScheduler, require_unused
from fzero.interop.trainer.options import Resolved, ZeroArgument, require_honoured
from fzero.interop.trainer.stand_ins import has_stand_ins, unshard_module
from fzero.runtime.mesh import Mesh
from fzero.runtime.serialization.captured import names_in

VERSIONS = {"transformers": ("5.27", "6"), "accelerate": ("1.16", "2"), "trl": ("1.20", "2")}  # from, and below
_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer")


def require_supported(trainer_class: type) -> None:
    """Refuse a class, or a version of a library, that the hooks were not written for."""
    from_trl = [cls.__name__ for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.")]
    problems = []
    for library, (first, beyond) in VERSIONS.items():
        if library != "trl" or from_trl:
            found = sys.modules[library].__version__
            if not Version(first) <= Version(Version(found).base_version) < Version(beyond):
                problems.append(f'{library} is {found}: pip install "{library}>={first},<{beyond}"')
    for name, hook in vars(ZeroHooks).items():
        if not problems and name.startswith("_") and not name.endswith("__") and inspect.isfunction(hook):
            theirs = getattr(transformers.Trainer, name, lambda: None)
            if inspect.signature(theirs).parameters.keys() != inspect.signature(hook).parameters.keys():
                problems.append(f"transformers {transformers.__version__} has changed Trainer.{name}: install 5.27")
    refuse("fz.with_zero does not support what is installed", problems, "Or upgrade fzero.")
    if from_trl and from_trl[0] not in _TRL_TRAINERS:
        raise UsageError(
            f"fz.with_zero supports TRL's {', '.join(_TRL_TRAINERS)}, and not its {from_trl[0]}. "
            "Write that method as a loss for fz.zero."
        )


class TakesZero:
    """The first base class, whose constructor runs before the class's own."""

    def __init__(self, *positional: Any, zero: Any = None, **named: Any) -> None:
        given = [x for x in (*positional, *named.values()) if isinstance(x, transformers.TrainingArguments)]
        for args in given:  # before a large model is read
            require_honoured(args)
        argument = ZeroArgument(zero, timeout=(given[0] if given else transformers.TrainingArguments).ddp_timeout)
        self.zero_engine = Engine(self, argument)
        _intercept_steps(self, self.zero_engine)
        with _trl_opening_sharded(type(self), argument) as open_for_trl:

            def opened(parameter: str, value: Any) -> Any:
                if parameter not in ("model", "ref_model") or not isinstance(value, str | os.PathLike):
                    return value
                name = os.fspath(value)
                if open_for_trl is None:
                    return files.open_sharded(_open_as_saved, name, argument)
                kwargs = getattr(given[0], "model_init_kwargs", None) if given else None
                return open_for_trl(name, **kwargs or {}) if parameter == "ref_model" else name

            parameters = _positional_parameters(super().__init__)
            super().__init__(*map(opened, parameters, positional), **{k: opened(k, x) for k, x in named.items()})


def _positional_parameters(constructor: Callable[..., None]) -> Iterator[str]:
    """The name of each positional argument. Where a constructor passes its `*args` on, the first is the model."""
    parameters = inspect.signature(constructor).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return itertools.chain(names, [] if "model" in names else ["model"], itertools.repeat(""))


def _open_as_saved(name: str, **kwargs: Any) -> Any:
    """Open a model with the class that saved it."""
    architectures = transformers.AutoConfig.from_pretrained(name).architectures or [""]
    if (cls := getattr(transformers, architectures[0], None)) is None:
        raise UsageError(f"The config of {name} names no class of transformers. Open the model, and pass that.")
    return cls.from_pretrained(name, **kwargs)


@contextlib.contextmanager
def _trl_opening_sharded(trainer_class: type, argument: ZeroArgument) -> Iterator[Callable[..., Any] | None]:
    """Have TRL open models sharded during the block. It gives the function for that, or None if TRL is not in use."""
    modules = [sys.modules[cls.__module__] for cls in trainer_class.__mro__ if cls.__module__.startswith("trl.")]
    if not modules:
        yield None
        return
    if (create := getattr(modules[0], "create_model_from_path", None)) is None:
        raise UsageError(f"TRL {sys.modules['trl'].__version__} opens models in a new way. Upgrade fzero, or use 1.20.")

    def open_sharded(name: str, architecture: Any = None, **kwargs: Any) -> Any:
        return files.open_sharded(functools.partial(create, architecture=architecture), name, argument, **kwargs)

    with replaced(modules[0], create_model_from_path=open_sharded):
        yield open_sharded


def _intercept_steps(trainer: Any, engine: Engine) -> None:
    """Put the engine in front of the methods that run the model. On the instance, it is in front of all overrides."""
    classes: Any = type(trainer).__mro__
    for cls in classes:
        names = names_in(inspect.unwrap(cls.training_step).__code__) if "training_step" in vars(cls) else frozenset()
        if names & {"clip_grad_norm_", "clip_grad_value_"} or ("grad" in names and not names & {"autograd", "func"}):
            raise UsageError(
                f"{cls.__name__}.training_step uses gradients, but backward runs only after it returns. "
                "Read or change each weight's .grad in a callback's on_pre_optimizer_step."
            )
    trainer.training_step = engine.training_step
    for name in ("prediction_step", "compute_ref_log_probs"):
        if hasattr(trainer, name):
            setattr(trainer, name, functools.partial(engine.evaluated, getattr(type(trainer), name)))
    if hasattr(trainer, "_precompute_ref_logps"):  # shard once, and not for each batch

        def precompute(*args: Any, **kwargs: Any) -> Any:
            with engine.sharded():
                return type(trainer)._precompute_ref_logps(trainer, *args, **kwargs)

        trainer._precompute_ref_logps = precompute


class PreparedOptimizer(AcceleratedOptimizer):
    """What the Trainer steps. Its parameter groups are those of the torch optimizer, and its state is the engine's."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        require_unused(optimizer)
        super().__init__(optimizer, device_placement=False)
        self._engine = engine

    def step(self, closure: None = None) -> None:
        self._engine.finish_step()
        self.optimizer._opt_called = True  # or a scheduler that was made for it warns that it never stepped

    @property
    def step_was_skipped(self) -> bool:
        return self._engine.metrics.skipped


class ZeroHooks(transformers.Trainer):
    """The last base class before Trainer. Each private method here replaces or wraps Trainer's of that name."""

    zero_engine: Engine
    optimizer: Any
    lr_scheduler: Any

    @property
    def zero_mesh(self) -> Mesh:
        """The mesh that the model is sharded on."""
        return self.zero_engine.argument.mesh

    def unshard_model(self) -> nn.Module:
        """Give `self.model` ordinary weights again, and return it. All processes must call this."""
        unshard_module(self.model)
        return self.model

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        engine, accelerator = self.zero_engine, self.accelerator
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or accelerator.parallelism_config is not None:
            raise UsageError("accelerate is set up for deepspeed, fsdp or parallelism_config. Launch with torchrun.")
        engine.options = engine.argument.resolve(self.args).options
        prepare_other = accelerator.prepare_model

        def prepare_model(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            is_ours = model is self.model or model is getattr(self, "ref_model", None)
            return model if is_ours else prepare_other(model, *args, **kwargs)

        accelerator.prepare_model = prepare_model

    def _clip_grad_norm(self, model: nn.Module) -> float:
        return self.zero_engine.metrics.grad_norm  # the step has clipped

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        return self.zero_engine.metrics.grad_norm

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Leave the model where it is, since only its shards need fit on the device. A teacher, say, is moved."""
        if self.model is not None and model is not self.model:
            super()._move_model_to_device(model, device)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        with self.zero_engine.sharded():
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, trial, ignore_keys_for_eval)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        engine = self.zero_engine
        resolved = engine.argument.resolve(self.args, max_steps)
        engine.options = resolved.options
        if resolved.recipe is not None and self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            trained = [weight for weight in self.model.parameters() if weight.requires_grad]
            self.optimizer = ConfigOptimizer(trained, resolved.recipe, resolved.lr)
        prepare = functools.partial(_prepare_optimizer, self, resolved, self.accelerator.prepare_optimizer)
        with replaced(self.accelerator, prepare_optimizer=prepare):
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if resolved.schedule is not None and not isinstance(self.lr_scheduler, ConfigScheduler):
            raise UsageError("The config has a scheduler, and so has optimizers= or create_scheduler. Keep one.")
        return prepared

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        engine = self.zero_engine
        options = engine.options
        if not self.is_in_train and (self.args.fp16_full_eval or self.args.bf16_full_eval):
            options = options | {"precision": "fp16" if self.args.fp16_full_eval else "bf16"}
        # With is_in_train, Trainer does not cast the model itself.
        with engine.sharded(), replaced(engine, options=options), replaced(self, is_in_train=True):
            return super().evaluation_loop(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not has_stand_ins(self.model):
            return super()._save(output_dir, state_dict)
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        files.save_model(self.zero_engine, folder)
        if self.args.should_save:
            processor = self.processing_class
            if processor is None:
                processor = getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        files.save_state(self.zero_engine, output_dir, self.get_total_train_batch_size(self.args))
        super()._save_optimizer_and_scheduler(os.path.join(output_dir, files.FOLDER))  # the groups and the scheduler

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not files.has_state(resume_from_checkpoint):  # it has only the model, which is written through the stand-ins
            files.require_resumable(resume_from_checkpoint)
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and files.has_state(checkpoint):
            super()._load_optimizer_and_scheduler(os.path.join(checkpoint, files.FOLDER))
            files.load_state(self.zero_engine, checkpoint, self.get_total_train_batch_size(self.args))

    def _load_best_model(self) -> None:
        if self.args.save_only_model or not files.has_state(self.state.best_model_checkpoint):
            return super()._load_best_model()
        files.load_weights(self.zero_engine, self.state.best_model_checkpoint)


def _prepare_optimizer(trainer: Any, resolved: Resolved, register: Any, optimizer: Any, **options: Any) -> Any:
    """Hand the Trainer's optimizer to the engine, and give it the config's scheduler if there is one."""
    engine = trainer.zero_engine
    given = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
    if resolved.recipe is not None and not isinstance(given, ConfigOptimizer):
        raise UsageError(
            "The config has an optimizer, and so has optimizers=, optimizer_cls_and_kwargs= or create_optimizer. "
            "Keep one."
        )
    prepared = PreparedOptimizer(given, engine)
    engine.start(given)
    if resolved.schedule is not None and trainer.lr_scheduler is None:
        trainer.lr_scheduler, trainer._created_lr_scheduler = ConfigScheduler(prepared, resolved.schedule), True
    return register(prepared)

"""`with_zero`. It imports transformers only when it is called."""

import sys
from typing import Any

from fzero.errors import UsageError


def with_zero(trainer_class: type) -> Any:
    """A subclass of a transformers `Trainer` class, such as TRL's `SFTTrainer`, that trains with ZeRO.

    It takes one more argument. `zero` is a DeepSpeed config, as a path or a dict, whose "auto" values are filled from
    the `TrainingArguments`; or it is a dict of `fz.zero`'s options. The default is stage 3. A `model` or a `ref_model`
    that is given by name is born sharded. An argument that cannot be honoured is refused by name.

    Run the script under torchrun, or as one process. docs/trainer.md has the details.

    >>> import transformers
    >>> Trainer = fz.with_zero(transformers.Trainer)  # and then Trainer(model, args, ..., zero="ds_config.json")
    >>> issubclass(Trainer, transformers.Trainer)
    True
    """
    library = sys.modules.get("transformers")
    if library is None or not isinstance(trainer_class, type) or not issubclass(trainer_class, library.Trainer):
        raise UsageError(f"fz.with_zero takes transformers' Trainer class or a subclass of it, not {trainer_class!r}.")
    from fzero.interop.trainer import hooks

    hooks.require_supported(trainer_class)
    if issubclass(trainer_class, hooks.ZeroHooks):
        return trainer_class
    # The hooks come just before Trainer, so that the class's own methods still run, and reach them through super().
    bases = (hooks.ZeroHooks,) if trainer_class is library.Trainer else (trainer_class, hooks.ZeroHooks)
    return type(trainer_class.__name__, (hooks.TakesZero, *bases), {"__doc__": trainer_class.__doc__})

"""Opening a model by name, and the files of a Trainer's checkpoints."""

import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fzero import tree as trees
from fzero.checkpoint.load import load
from fzero.checkpoint.save import save
from fzero.errors import CheckpointError, UsageError
from fzero.interop.huggingface.folder import allow_replacing
from fzero.interop.huggingface.load import from_pretrained
from fzero.interop.huggingface.save import save_pretrained
from fzero.interop.trainer.engine import Engine
from fzero.interop.trainer.options import ZeroArgument
from fzero.interop.trainer.stand_ins import QUANTISED, require_unquantised, stand_in_for
from fzero.sharding.sharded import Sharded, mark_donated
from fzero.training.offload import Offload

FOLDER = "zero"  # within a checkpoint
_STATE = "state"


def open_sharded(open_model: Callable[..., Any], name: str, argument: ZeroArgument, **kwargs: Any) -> nn.Module:
    """`open_model(name, **kwargs)` with stand-ins for its weights, of which each rank has read only its shards."""
    if kwargs.get("quantization_config") is not None:
        raise UsageError(QUANTISED)
    opened: list[nn.Module] = []

    def keep(model: nn.Module) -> nn.Module:
        require_unquantised(model)
        opened.append(model)
        return model

    kwargs = {key: value for key, value in kwargs.items() if key not in ("device_map", "quantization_config")}
    cls, offload = types.SimpleNamespace(from_pretrained=open_model), Offload(params=argument.location)
    params, _ = from_pretrained(cls, name, argument.mesh, adapt=keep, offload=offload, **kwargs)
    stand_in_for(opened[0], params)
    return opened[0].eval()


def save_model(engine: Engine, folder: Path) -> None:
    """Write what the model's `save_pretrained` would. Like that, it replaces a model that is there."""
    with engine.sharded():
        model = engine.model
        if engine.argument.mesh.process_index == 0:
            for adapter in ["", *getattr(model.module, "peft_config", ())]:
                allow_replacing(folder / adapter)
        trained = {name for name, weight in model.weights.items() if weight.requires_grad}
        dtypes = {model.weights[name].dtype for name in trained}
        is_widened = any(model.params[name].dtype != model.weights[name].dtype for name in trained)
        save_pretrained(folder, model.params, model.apply, dtype=min(dtypes, key=str) if is_widened else None)


def has_state(checkpoint: str | Path) -> bool:
    return Path(checkpoint, FOLDER, _STATE).is_dir()


def require_resumable(checkpoint: str | Path) -> None:
    """Refuse a checkpoint of another engine, whose optimizer state would be dropped."""
    if foreign := [name for name in ("optimizer.pt", "optimizer.bin", "latest") if Path(checkpoint, name).exists()]:
        raise CheckpointError(
            f"resume_from_checkpoint: {checkpoint} was not written by fz.with_zero, which cannot read the optimizer "
            f"state that goes with its {foreign[0]}. Finish that run as it began, or load it as the model of a new one."
        )


def save_state(engine: Engine, checkpoint: str | Path, batch_size: int) -> None:
    """Save the sharded state. Weights that have always been frozen, such as the base of an adapter, are left out."""
    state, weights = engine.state, engine.model.weights
    names = [name for name, x in weights.items() if name in engine.trained or not isinstance(x, nn.Parameter)]
    state = state._replace(params={name: state.params[name] for name in names})
    facts = {"names": names, "trains": {name: x.requires_grad for name, x in weights.items()}, "batch_size": batch_size}
    save(Path(checkpoint, FOLDER, _STATE), {"state": state, **facts})


def load_weights(engine: Engine, checkpoint: str | Path) -> None:
    folder, params = Path(checkpoint, FOLDER, _STATE), engine.model.params
    names = load(folder, like={"names": ...})["names"]
    if unknown := [name for name in names if name not in params]:
        raise CheckpointError(f"{checkpoint} has weights that the model lacks, such as {unknown[0]}. Use its model.")
    like = engine.state._replace(params={name: params[name] for name in names}, opt_state=None, loss_scale=None)
    engine.model.update(load(folder, like={"state": like})["state"].params)
    engine.trained |= set(names)


def load_state(engine: Engine, checkpoint: str | Path, batch_size: int) -> None:
    """Load the sharded state, on any number of ranks."""
    folder, weights = Path(checkpoint, FOLDER, _STATE), engine.model.weights
    facts = load(folder, like={"trains": ..., "batch_size": ...})
    # A callback may have frozen or unfrozen weights by then, and the optimizer has state for those that trained.
    scripts_own = {name: weight.requires_grad for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.requires_grad_(facts["trains"].get(name, weight.requires_grad))
    engine.up_to_date()
    for name, weight in weights.items():  # the next step takes this in, unless a callback changes it again
        weight.requires_grad_(scripts_own[name])
    load_weights(engine, checkpoint)
    like = engine.take_state()
    for leaf in trees.flatten(like.opt_state).leaves:  # so that there need be room for only one
        if isinstance(leaf, Sharded):
            mark_donated(leaf)
    engine.state = load(folder, like={"state": like.replace(params=None, loss_scale=...)})["state"].replace(params={})
    if facts["batch_size"] != batch_size:
        warnings.warn(
            f"{checkpoint} was trained on {facts['batch_size']} examples a step, and this run has {batch_size}. The "
            "Trainer finds its place in the data by the step, so it will skip or repeat examples. To keep the place, "
            "change gradient_accumulation_steps or per_device_train_batch_size along with the number of ranks.",
            stacklevel=2,
        )

"""Writing trained weights as a folder that transformers or peft opens."""

import contextlib
import copy
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from fzero import rules
from fzero import tree as trees
from fzero.checkpoint import files
from fzero.checkpoint.save import as_path
from fzero.errors import CheckpointError, UsageError
from fzero.interop.module import Apply
from fzero.ranks.mesh import run
from fzero.ranks.rank import Rank
from fzero.spmd.placement import wholes_of
from fzero.spmd.sharded import Sharded, identity, require_usable

_RECORD = "fzero-export.json"  # which files fzero wrote here, so that it may replace those and no others
_WEIGHTS = re.compile(r"(adapter_)?model\.safetensors(\.index\.json)?|adapter_config\.json")


def save_pretrained(path: str | os.PathLike[str], params: Mapping[str, Any], apply: Apply) -> None:
    """Write what the module's own `save_pretrained` would: the model and its config, or for peft only the adapter.

    `params` may be sharded or plain. Sharded ones stream through rank 0 a few at a time; under a launcher, all ranks
    must call this. Other files in the folder, such as a tokenizer's, are left alone.
    """
    folder = as_path(path)
    if not isinstance(apply, Apply) or not isinstance(params, Mapping):
        raise UsageError("Call it as fz.save_pretrained(path, state.params, apply), with the apply of these params.")
    outlines = {name: rules.outline(leaf, trains=False) for name, leaf in params.items()}
    module: Any = apply.bind(outlines)
    if hasattr(module, "peft_config"):
        file, names, configs = "adapter_model.safetensors", _adapter_names(module, outlines), [_adapter_config(module)]
    else:
        file, names, configs = "model.safetensors", {name: name for name in params}, _model_configs(module, params)
    entries = files.widest_first(
        {key: files.Entry(params[n].dtype, tuple(params[n].shape)) for key, n in names.items()}
    )
    leaves = [params[names[key]] for key in entries]
    if mesh := next((leaf.mesh for leaf in params.values() if isinstance(leaf, Sharded)), None):
        run(mesh, "fz.save_pretrained", _gather_and_write, folder, file, entries, leaves, configs)
    else:
        _write(folder, file, entries, iter(leaves), configs)


def _adapter_names(module: Any, outlines: Mapping[str, Tensor]) -> dict[str, str]:
    """From peft's name for each tensor of the adapter, its name in params."""
    from peft import get_peft_model_state_dict
    from transformers import AutoConfig

    if len(module.peft_config) != 1:
        raise UsageError(f"The module has several adapters, {list(module.peft_config)}, and only one can be saved.")
    names = {id(outline): name for name, outline in outlines.items()}
    ((adapter, config),) = module.peft_config.items()
    embeddings = any(layer in (config.target_modules or ()) for layer in ("embed_tokens", "lm_head"))
    with contextlib.suppress(OSError, AttributeError, ValueError):  # left to itself, peft would ask the hub for this
        base = AutoConfig.from_pretrained(module.config.name_or_path, local_files_only=True)
        embeddings = embeddings or base.get_text_config().vocab_size != module.config.get_text_config().vocab_size
    saved = get_peft_model_state_dict(
        module, module.state_dict(keep_vars=True), adapter, save_embedding_layers=embeddings
    )
    if computed := [key for key, tensor in saved.items() if id(tensor) not in names]:
        raise UsageError(
            f"This kind of adapter computes {', '.join(computed)} when it is saved. "
            "Use apply.bind(fz.unshard(params)).save_pretrained(path)."
        )
    prefix = "base_model.model." if getattr(module, "_hf_peft_config_loaded", False) else ""  # from add_adapter
    return {prefix + key: names[id(tensor)] for key, tensor in saved.items()}


def _adapter_config(module: Any) -> Any:
    config = copy.deepcopy(next(iter(module.peft_config.values())))
    config.inference_mode = True
    return config


def _model_configs(module: Any, params: Mapping[str, Any]) -> list[Any]:
    if not hasattr(getattr(module, "config", None), "save_pretrained"):
        return []
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    config.dtype = max((x for x in params.values() if x.dtype.is_floating_point), key=lambda x: x.numel()).dtype
    return [config, module.generation_config] if module.can_generate() else [config]


def _gather_and_write(
    rank: Rank, folder: Path, file: str, entries: dict[str, files.Entry], leaves: list[Any], configs: list[Any]
) -> None:
    flat = trees.listed([(key,) for key in entries], leaves)
    require_usable(rank, flat, "params")
    rank.agreement.meet(f"fz.save_pretrained of {identity(flat)}", hint="All ranks must call it, not only rank 0.")

    def wholes() -> Iterator[Tensor]:
        for key, leaf in zip(entries, leaves, strict=True):
            if isinstance(leaf, Sharded):
                rank.agreement.meet(f"gathering {key}")  # where the others hear if rank 0 could not write
                ((_, leaf),) = wholes_of(rank, {0: leaf})
            yield leaf

    if rank.index == 0:
        _write(folder, file, entries, wholes(), configs)
    else:
        for _ in wholes():
            pass


def _write(
    folder: Path, file: str, entries: dict[str, files.Entry], tensors: Iterator[Tensor], configs: list[Any]
) -> None:
    files.make_folder(folder)
    staging = folder / f"fzero-{secrets.token_hex(8)}.partial"
    with files.explaining("write", folder), contextlib.ExitStack() as cleanup:
        staging.mkdir()
        cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        for config in configs:
            config.save_pretrained(staging)
        new, ours = {*os.listdir(staging), file}, _written_before(folder)
        present = {name for name in os.listdir(folder) if name in new or _WEIGHTS.fullmatch(name)}
        if other_kind := sorted(present - new):
            raise CheckpointError(
                f"{folder} has {', '.join(other_kind)}, which a loader could mix up with {file}. Use another folder."
            )
        if foreign := sorted(name for name in present if _stamp(folder / name) not in ours.get(name, ())):
            raise CheckpointError(
                f"{folder} has files that fzero did not write, or that have changed since: {', '.join(foreign)}. "
                "They will not be overwritten: save to another folder, or move them."
            )
        files.write_tensors(staging / file, entries, {"format": "pt"}, tensors)
        # The record goes first, with both versions of each file, in case this is cut short.
        record = {name: [_stamp(at / name) for at in (staging, folder) if (at / name).exists()] for name in new}
        files.write_durably(staging / _RECORD, [json.dumps({"fzero": record}).encode()])
        for name in [_RECORD, *new]:
            files.rename_durably(staging / name, folder / name)


def _stamp(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type, unused-ignore]


def _written_before(folder: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((folder / _RECORD).read_text())["fzero"])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{folder / _RECORD} is not fzero's, and will not be overwritten. Move it.") from None

"""Opening a transformers model with no process ever holding it: each rank reads its own slices of the files."""

import json
import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fzero import transformers_private
from fzero.checkpoint.reading import Region, ShardToRead, read_shards
from fzero.comm.placement import shard_at
from fzero.errors import CheckpointError, Error, UsageError, is_out_of_memory, require_callable
from fzero.interop.huggingface.quantised import QuantisedLeaf, require_4_bits, shard_quantised
from fzero.interop.huggingface.store import Store, WeightEntry
from fzero.interop.huggingface.weight_files import WeightReader
from fzero.nn.functional import Apply, split
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, grid_of, run
from fzero.runtime.rank import Rank
from fzero.sharding.layout import layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Sharded, mark_of, marked
from fzero.sharding.specs import P, partition
from fzero.training.offload import Offload, offload_from
from fzero.training.params.placeholder import Placeholder


def from_pretrained(
    cls: Any,
    name: str | os.PathLike[str],
    mesh: Mesh,
    *,
    adapt: Callable[[nn.Module], nn.Module] | None = None,
    offload: str | Offload | None = None,
    **kwargs: Any,
) -> tuple[dict[str, Any], Apply]:
    """`fz.functional(cls.from_pretrained(name, **kwargs).train(), mesh)`, without the whole model in any process.

    `cls` is a transformers class, and `name` a folder or a model on the hub. The files are those that transformers
    would read, safetensors or `.bin`, and no code in them is run. They load as float32 unless `dtype=` says otherwise.
    What the files lack, such as a new head, is initialised.

    `adapt(module) -> module` runs before the weights are read, as in `lambda m: peft.get_peft_model(m, config)`.
    The weights follow its renames, and those that it freezes stay frozen. `offload` is as in `functional`.

    For QLoRA, pass `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`, or name a model that is stored so.
    Its 4-bit weights are sharded and gathered packed. Other quantisation methods are refused.
    """
    grid_of(mesh)  # refuses anything else, before the download
    location = offload_from(offload).params
    if not hasattr(cls, "from_pretrained"):
        raise UsageError(f"cls must be a transformers class, such as AutoModelForCausalLM, not {cls!r}.")
    if adapt is not None:
        require_callable("adapt", adapt)
    model, missing, paths = _on_meta(cls, os.fspath(name), kwargs)
    store = Store(model, paths)
    _tie_stored_copies(model, store)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    absent = [key for key, tensor in tensors.items() if tensor.is_meta and not store.has(tensor)]
    # transformers has said which it lacks. Any other must not be initialised in silence.
    expected = model.state_dict().keys() - missing
    if lost := [key for key in absent if key in expected]:
        raise CheckpointError(
            f"fzero cannot tell where {name} stores {', '.join(lost)}. "
            "Open it with transformers, and pass the model to fz.functional(model, mesh)."
        )
    store.stand_in(model, absent)
    if adapt is not None:
        model = adapt(model)
        if not isinstance(model, nn.Module):
            raise UsageError(f"adapt must return the module, not {type(model).__name__}.")

    params, apply = split(model.train())
    specs = partition(params, mesh)
    loaded = _load(store, params, specs, mesh, location)
    store.close()
    return shard_at(params | loaded, specs, mesh, location), apply


def _on_meta(cls: Any, name: str, kwargs: Mapping[str, Any]) -> tuple[Any, set[str], list[Path]]:
    """The model on the meta device, the keys that the files lack, and the files. transformers checks the shapes."""
    if taken := sorted(kwargs.keys() & {"device_map", "state_dict", "tp_plan", "gguf_file"}):
        raise UsageError(f"fz.from_pretrained places the weights itself, and cannot take {', '.join(taken)}.")
    if not kwargs.get("weights_only", True):
        raise UsageError("fz.from_pretrained runs no code from a file of weights, and cannot take weights_only=False.")
    defaults = {"use_kernels": False} | ({} if "torch_dtype" in kwargs else {"dtype": torch.float32})
    options = defaults | dict(kwargs) | {"device_map": "meta", "output_loading_info": True}
    try:
        with (
            transformers_private.recording_weight_files() as chosen,
            transformers_private.quantising_on_meta(require_4_bits),
        ):
            model, report = cls.from_pretrained(name, **options)
    except Error:
        raise
    except pickle.UnpicklingError as error:
        cause = re.search(r"(Unsupported|Trying to|Can only) .*?(?=\. |$)", str(error), re.MULTILINE)
        # Not chained, since torch's own advice is to run the file.
        raise CheckpointError(
            f"The .bin weights of {name} are damaged, or cannot be read without running code from them"
            f"{f' ({cause[0]})' if cause else ''}. Download them again or, if they are yours, save only the tensors."
        ) from None
    except json.JSONDecodeError as error:  # transformers explains a damaged config itself
        raise CheckpointError(f"The .index.json of {name} is not valid JSON: {error}. Download it again.") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise CheckpointError(f"transformers could not open {name}: {str(error) or repr(error)}") from error
    if transformers_private.has_own_adapters(model):
        raise UsageError(f"{name} is an adapter. Open its base model, with adapt= for LoRA.")
    transformers_private.forget_quantiser_conversions(model)
    vars(model).pop("hf_device_map", None)
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    missing |= transformers_private.keys_that_may_be_missing(model)
    paths = [Path(file).absolute() for file in chosen[0]] if chosen else []
    return model, missing, paths


def _tie_stored_copies(model: Any, store: Store) -> None:
    """Tie the weights that the config ties and that the files hold twice, as every `.bin` does.

    transformers ties them if they are equal, which it cannot tell on the meta device.
    """
    tensors = model.state_dict(keep_vars=True)
    for target, source in list(model.all_tied_weights_keys.items()):
        if tensors[target] is tensors[source] or not (store.has(tensors[target]) and store.has(tensors[source])):
            continue
        if store.are_equal(tensors[target], tensors[source]):
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensors[source])
        else:
            del model.all_tied_weights_keys[target]


def _load(store: Store, params: dict[str, Any], specs: dict[str, P], mesh: Mesh, location: Location) -> dict[str, Any]:
    """The leaves of `params` that are placeholders, sharded."""
    lazy = {key: x for key, x in params.items() if isinstance(x, Placeholder)}
    in_parts = {key: store.entries[x.position] for key, x in lazy.items() if store.can_read_in_parts(x)}
    quantised = {key: entry.source for key, entry in in_parts.items() if isinstance(entry.source, QuantisedLeaf)}
    targets = {
        key: ShardToRead(in_parts[key], layout_of(x.shape, specs[key], grid_of(mesh)), x.dtype, mark_of(x), location)
        for key, x in lazy.items()
        if key in in_parts and key not in quantised
    }
    loaded = run(mesh, "fz.from_pretrained", _read_shards, targets)
    if quantised:
        loaded |= run(mesh, "fz.from_pretrained", shard_quantised, quantised, specs, location)
    # What transformers converts, or cannot be read in parts, passes through this process in full, file by file.
    for key in sorted(lazy.keys() - loaded.keys(), key=lambda key: (store.file(lazy[key].position), key)):
        full = marked(lazy[key].detach().clone(), mark_of(lazy[key]))
        loaded[key] = shard_at(full, specs[key], mesh, location)
    return loaded


def _read_shards(rank: Rank, targets: dict[str, ShardToRead]) -> dict[str, Sharded]:
    facts = [(key, target.layout.shape, target.dtype, target.mark) for key, target in targets.items()]
    rank.checker.barrier(f"fz.from_pretrained of {len(targets)} leaves #{digest(facts):x}")
    reader = WeightReader()

    def read(entry: WeightEntry, region: Region, dtype: torch.dtype) -> Tensor:
        return entry.cast(reader.read(entry.source)[region], rank.device)

    by_file = dict(sorted(targets.items(), key=lambda item: item[1].source.source.file))
    return read_shards(rank, by_file, read)

"""Loading bitsandbytes' 4-bit weights. Each is quantised or read by one rank, which sends the others their shards."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero.comm import bucketing
from fzero.comm.owners import Job, run_once
from fzero.errors import CheckpointError, UsageError, refuse
from fzero.interop.huggingface.weight_files import StoredTensor, WeightReader
from fzero.nn.quantised.layers import USE_4_BITS, layers_4bit
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.rank import Rank
from fzero.sharding.layout import layout_of
from fzero.sharding.offload import Location
from fzero.sharding.sharded import Mark, Sharded
from fzero.sharding.specs import P
from fzero.tree import Path

if TYPE_CHECKING:
    from fzero.nn.quantised.packing import Packing

Read = Callable[[Any], Tensor]  # from a tensor's source to its values
_STATE = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]  # stored under the weight's key and a dot
_STATE += ["quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"]
_NESTED_BLOCKSIZE = 256  # what `quantize_4bit` uses


def require_4_bits(config: Any) -> None:
    """Refuse a `quantization_config`, given or stored, of any method but bitsandbytes' 4 bits."""
    get = config.get if isinstance(config, dict) else lambda name: getattr(config, name, None)
    if get("load_in_4bit"):
        return
    method = get("quant_method")
    if get("load_in_8bit"):
        method = "bitsandbytes' 8-bit weights"
    elif method in (None, "bitsandbytes"):
        raise UsageError(f"quantization_config must name a method, and {config!r} does not. {USE_4_BITS}")
    raise UsageError(f"fzero cannot shard a model quantised with {getattr(method, 'value', method)}. {USE_4_BITS}")


class QuantisedWeight(NamedTuple):
    """How to get a layer's codes and scales from the files."""

    packing: "Packing"
    weight: Any  # the source of the weight, or of its codes
    state: dict[str, StoredTensor]  # what is stored beside the codes; empty if the weight is still to be quantised
    is_transposed: bool = False  # in the files, as GPT-2's are

    def make(self, read: Read, device: torch.device) -> tuple[Tensor, Tensor]:
        """The codes and the scales, in full."""
        weight = read(self.weight)
        if self.state:
            return self.packing.pack(weight, _read_state(self.state, read))
        return self.packing.quantise(weight.T if self.is_transposed else weight, device)


def find_quantised(
    model: Any, sources: Mapping[str, Any], stored: Mapping[str, StoredTensor], read: Read
) -> dict[str, QuantisedWeight]:
    """Each 4-bit weight of a model on the meta device, by its key. `sources` says where the model's weights are."""
    layers = {f"{path}.weight": layer for path, layer in layers_4bit(model).items()}
    if not layers:
        return {}
    others = set(model.modules()) - set(layers.values())
    unquantised = {id(weight) for module in others for weight in module.parameters(recurse=False)}
    in_files = {id(layer.weight) for key, layer in layers.items() if key in sources} - unquantised
    refuse(
        "These weights cannot be quantised, since the files lack them or they are tied to an embedding",
        [key for key, layer in layers.items() if id(layer.weight) not in in_files],
        "Name their layers, and the output layer, in the quantization_config's llm_int8_skip_modules.",
    )
    find = functools.partial(_as_stored, stored=stored, read=read) if model.hf_quantizer.pre_quantized else _to_quantise
    return {key: find(key, layer, sources[key]) for key, layer in layers.items() if key in sources}


def _to_quantise(key: str, layer: Any, source: Any) -> QuantisedWeight:
    from fzero.nn.quantised.packing import Packing

    weight, shape = layer.weight, torch.Size([layer.out_features, layer.in_features])
    is_transposed = not issubclass(layer.source_cls, nn.Linear)
    if source.shape != (shape[::-1] if is_transposed else shape):  # transformers does not check a quantised one
        raise CheckpointError(f"{key} is stored as {list(source.shape)}, which does not fit the model's {layer}.")
    nested_blocksize = _NESTED_BLOCKSIZE if weight.compress_statistics else None
    packing = Packing(shape, weight.dtype, weight.quant_type, weight.blocksize, nested_blocksize, weight.quant_storage)
    return QuantisedWeight(packing, source, {}, is_transposed)


def _as_stored(key: str, layer: Any, source: Any, stored: Mapping[str, StoredTensor], read: Read) -> QuantisedWeight:
    from fzero.nn.quantised.packing import Packing

    problem = CheckpointError(f"The files do not hold {key} as 4-bit codes and scales that fit the model's {layer}.")
    if not isinstance(source, StoredTensor):
        raise problem
    beside = {name: stored[f"{source.key}.{name}"] for name in _STATE if f"{source.key}.{name}" in stored}
    try:
        state = _read_state(beside, read)
    except (ValueError, KeyError, AssertionError) as error:
        raise problem from error
    codes = read(source)
    packing = Packing.of(state, codes.dtype)
    if packing.shape != (layer.out_features, layer.in_features) or not packing.fits(codes, state):
        raise problem
    return QuantisedWeight(packing, source, beside)


def _read_state(state: Mapping[str, StoredTensor], read: Read) -> Any:
    from bitsandbytes.functional import QuantState

    return QuantState.from_dict({name: read(stored) for name, stored in state.items()}, torch.device("cpu"))


class QuantisedLeaf(NamedTuple):
    """The source of a layer's codes or scales."""

    owner: QuantisedWeight
    part: int  # its place in what `make` gives


def shard_quantised(
    rank: Rank, leaves: dict[str, QuantisedLeaf], specs: dict[str, P], location: Location
) -> dict[str, Sharded]:
    """Make these leaves, sharded. The ranks take different weights at the same time."""
    facts = [(key, repr(leaf.owner.packing)) for key, leaf in leaves.items()]
    rank.checker.barrier(f"fz.from_pretrained of {len(leaves)} quantised leaves #{digest(facts):x}")
    reader = WeightReader()
    keys_by_weight: dict[int, list[str]] = {}
    for key, leaf in leaves.items():
        keys_by_weight.setdefault(id(leaf.owner), []).append(key)

    def make(weight: QuantisedWeight, keys: list[str], _: Any) -> dict[str, Tensor]:
        made = weight.make(reader.read, rank.device)
        return {key: made[leaves[key].part] for key in keys}

    def empty_shard(key: str) -> Tensor:
        outline = leaves[key].owner.packing.outlines()[leaves[key].part]
        shape = layout_of(outline.shape, specs[key], rank.grid).shard_shape(rank.index)
        return torch.empty(shape, dtype=outline.dtype, device=rank.device)

    jobs, mark = [], Mark.FROZEN | Mark.PACKED
    for keys in keys_by_weight.values():
        weight = leaves[keys[0]].owner
        # More than a bucket, so that a rank sends each weight off before it makes the next.
        work, size = functools.partial(make, weight, keys), bucketing.BUCKET_BYTES + weight.packing.shape.numel()
        # Made first: shards made between the quantiser's temporaries would keep the allocator from reusing those.
        targets: dict[Path, Tensor] = {(key,): empty_shard(key) for key in keys if location is None}
        jobs.append(Job((), work, lambda path, _: specs[str(path[0])], location, mark, size, targets))
    return {key: leaf for made in run_once(rank, jobs, "quantisation") for key, leaf in made.items()}

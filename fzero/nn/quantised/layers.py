"""Finding a module's quantised layers. bitsandbytes' 4-bit linear ones get weights that can be sharded.

Any other kind is refused: it may keep part of a weight where fzero cannot see it, or change it in place.
"""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fzero.errors import refuse
from fzero.nn.skeleton import Skeleton

if TYPE_CHECKING:
    from fzero.nn.quantised.packing import Packing

USE_4_BITS = "Use BitsAndBytesConfig(load_in_4bit=True) on the full-precision model, or no quantisation."
_LIBRARIES = ("bitsandbytes", "torchao", "optimum")  # whose subclasses of Tensor are quantised weights


def layers_4bit(root: nn.Module) -> dict[str, Any]:
    """The module's 4-bit linear layers, bitsandbytes' own or fzero's, by path. It does not import bitsandbytes."""
    library = sys.modules.get("bitsandbytes.nn")
    return {path: each for path, each in root.named_modules() if library and isinstance(each, library.Linear4bit)}


def shardable(root: nn.Module) -> nn.Module:
    """`root`, or if it has bitsandbytes' 4-bit layers, a copy with fzero's. That shares all weights but the scales."""
    _refuse_other_methods(root)
    theirs = {path: layer for path, layer in layers_4bit(root).items() if not hasattr(layer, "packing")}
    if not theirs:
        return root
    refuse(
        "These 4-bit layers have not been quantised yet",
        [path for path, layer in theirs.items() if _state_of(layer) is None],
        "Call .to(device) on the module, or name them in llm_int8_skip_modules.",
    )
    refuse(
        "bitsandbytes has rounded and reordered these 4-bit layers for inference on the CPU",
        [path for path, layer in theirs.items() if hasattr(_state_of(layer), "original_qshape")],
        "Load the model again, and do not run it in eval mode before fz.functional.",
    )
    tensors = dict(root.named_parameters()) | dict(root.named_buffers())
    twin = Skeleton(root, tensors).fill(tensors)[0]
    take_over([twin.get_submodule(path) for path in theirs], _packed)
    return twin


def take_over(layers: Iterable[Any], pack: Callable[[Any], tuple["Packing", Tensor, Tensor]]) -> None:
    """Turn bitsandbytes' layers into fzero's, in place. `pack(layer)` gives the packing, the codes and the scales."""
    from fzero.nn.quantised.linear import Linear4bit

    by_weight: dict[int, list[Any]] = {}  # tied layers stay tied
    for layer in layers:
        by_weight.setdefault(id(layer.weight), []).append(layer)
    for tied in by_weight.values():
        packing, *tensors = pack(tied[0])
        leaves = [nn.Parameter(tensor, requires_grad=False) for tensor in tensors]
        for layer in tied:
            Linear4bit.take_over(layer, packing, *leaves)


def hand_back(root: nn.Module) -> None:
    """Give a bound copy bitsandbytes' own layers again, where its weights are ordinary tensors with values."""
    for layer in layers_4bit(root).values():
        if all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in layer.packed):
            layer.hand_back()


def _state_of(layer: Any) -> Any:
    """A layer's `QuantState`. The layer has it too, in case the weight has lost it."""
    return getattr(layer.weight, "quant_state", None) or layer.quant_state


def _packed(layer: Any) -> tuple["Packing", Tensor, Tensor]:
    from fzero.nn.quantised.packing import Packing

    packing = Packing.of(_state_of(layer), layer.weight.dtype)
    return packing, *packing.pack(layer.weight, _state_of(layer))


def _refuse_other_methods(root: nn.Module) -> None:
    first_paths: dict[str, str] = {}
    layers = layers_4bit(root)
    for path, module in root.named_modules():
        method = _unusual_layer(module) if path in layers else _method_of(module)
        if method is not None:
            first_paths.setdefault(method, path or "the model")
    problems = [f"{method}, as in {path}" for method, path in first_paths.items()]
    refuse("fzero cannot shard weights that are quantised by these methods", problems, USE_4_BITS)


def _unusual_layer(layer: nn.Module) -> str | None:
    """The name of a 4-bit layer whose class has a `forward` of its own, which fzero's layer would drop."""
    is_usual = type(layer).forward.__module__.startswith(("bitsandbytes.", "fzero."))
    return None if is_usual else f"{type(layer).__name__}, a subclass of bitsandbytes' Linear4bit"


def _method_of(module: nn.Module) -> str | None:
    """The name of the method by which `module` itself is quantised, if it is."""
    method = vars(module).get("quantization_method")  # as transformers and diffusers note it
    if vars(module).get("is_quantized") and method is not None and method != "bitsandbytes":
        return str(getattr(method, "value", method))
    if type(module).__module__ == "bitsandbytes.nn.parametrize":
        return "bitsandbytes' 4-bit parametrization"
    for kind in map(type, module.parameters(recurse=False)):
        if kind.__name__ == "Int8Params":
            return "bitsandbytes' 8-bit weights"
        if (library := kind.__module__.partition(".")[0]) in _LIBRARIES:
            return f"{kind.__name__} of {library}, in a {type(module).__name__}"
    return None

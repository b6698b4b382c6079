"""Every private torch API that fzero uses. Each has a test in tests/test_torch_private.py."""

import contextlib
import functools
import importlib
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._subclasses import fake_tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])


class _NoTorchFunction(classmethod):
    """Torch's marker for a disabled `__torch_function__`, which to the compiler looks like a classmethod.

    Under a function mode, the compiler reads a subclass's attributes, such as `dtype`, through its
    `__torch_function__`, and breaks the graph unless that is a classmethod in Python.
    """

    def __get__(self, *owner: Any) -> Any:
        return torch._C._disabled_torch_function_impl


def _without_modes(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunction():
        return func(*args, **kwargs or {})


# As a subclass's `__torch_function__`, this leaves its operations to `__torch_dispatch__`.
no_torch_function: Any = _NoTorchFunction(_without_modes)

DispatchMode = TorchDispatchMode

COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "torch._functorch")

to_copy: Any = torch.ops.aten._to_copy.default  # what `.to` and autocast come down to

# Forward mode asks this of each tensor and its tangent. It reads no values.
same_storage_size: Any = torch.ops.aten._has_same_storage_numel.default


def tensor_without_storage(cls: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of a `__torch_dispatch__` subclass with the geometry of `like`. Asking for its address raises."""
    tensor = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def before_assigning_data(check: Callable[[Tensor, Tensor], None]) -> Any:
    """Call `check(tensor, value)` before `tensor.data = value`, if either has a `__torch_dispatch__`.

    Torch tells neither subclass of it. This holds for as long as the result is alive.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        return operator.decompose(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, checked, "PythonTLSSnapshot")
    return library


def in_autocast_block() -> bool:
    """Whether a `with torch.autocast` is open. Unlike `is_autocast_enabled`, it holds in `__torch_dispatch__` too."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def detached_as(cls: type[T], tensor: Tensor) -> T:
    """`tensor.detach()` as a subclass. Unlike `as_subclass`, autograd does not take it for a view."""
    return Tensor._make_subclass(cls, tensor)


def is_unreferenced(tensor: Tensor) -> bool:
    """Whether no graph, view or transform holds `tensor`. Python's own references do not count."""
    return tensor._use_count() == 1  # type: ignore[attr-defined]


def become(leaf: Tensor, other: Tensor) -> None:
    """Give an unreferenced leaf the memory and class of `other`, which this uses up. It keeps its hooks.

    Nothing changes if torch holds a weak reference to it, as autocast's cache does.
    """
    hooks = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    other.requires_grad = leaf.requires_grad
    try:
        torch._C._swap_tensor_impl(leaf, other)
    except RuntimeError:
        return
    leaf.__class__, other.__class__ = type(other), type(leaf)
    if hooks[0] is not None:
        leaf._backward_hooks = hooks[0]
    if hooks[1] is not None:
        leaf._post_accumulate_grad_hooks = hooks[1]


def uncompiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing the compiler until `fn` is called.

    Not for closures: it puts `fn` in a reference cycle, and with it any tensors that it holds.
    """
    return cast(F, torch._disable_dynamo(fn))


def only_inlined(fn: F) -> F:
    """Let the compiler trace `fn` as part of its caller, but never compile it, or what it calls, on its own.

    It would do so to a function mode after a graph break, and then take one tensor method for another.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


@contextlib.contextmanager
def _turned_off(config: Any, name: str) -> Iterator[None]:
    """Set a flag of `config` to False during the block.

    Each call of a config's own `patch` makes a context variable, which its thread then keeps for ever.
    """
    before = getattr(config, name)
    setattr(config, name, False)
    try:
        yield
    finally:
        setattr(config, name, before)


def guarding_module_hooks() -> Any:
    """A context in which compiled code checks a module's hooks. By default one layer's hooks would pass for all."""
    return _turned_off(torch._dynamo.config, "skip_nnmodule_hook_guards")


def prefer_oldest_compilation() -> None:
    """Make the compiler run the oldest compilation that fits.

    By default it runs the latest, so a checkpoint could recompute with other code than its forward ran.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def compiling_for_subclasses() -> Any:
    """A context without the check of custom operators in compiled code's first call, which fails on a subclass."""
    return _turned_off(functorch_config, "check_custom_op_aliasing")


# The methods of a process group behind `all_gather_into_tensor` and `reduce_scatter_tensor`, in torch 2.11.
FLAT_COLLECTIVES = "_allgather_base", "_reduce_scatter_base"


def before_functional_collectives(hook: Callable[[str, Any], None]) -> Any:
    """Call `hook(name, operands)` before each collective of DTensor's kind, for as long as the result is alive."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    kinds = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"
    names = [name.removeprefix("_c10d_functional::") for name in torch._C._dispatch_get_all_op_names()]

    def hooked(name: str, *args: Any, **kwargs: Any) -> Any:
        hook(name, args[0])
        operator = getattr(torch.ops._c10d_functional, name).default
        return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    for name in names:
        if name.startswith(kinds) and name.isidentifier():
            for device in ("CPU", "CUDA"):
                library.impl(name, functools.partial(hooked, name), device)
    return library


def set_gloo_backend(group: Any, backend: Any) -> None:
    """Make a bare `ProcessGroup` run its collectives on a `ProcessGroupGloo`."""
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)


@contextlib.contextmanager
def one_nccl_call(group: Any) -> Iterator[None]:
    """Wrap the block in ncclGroupStart and ncclGroupEnd, so that NCCL runs its calls on all communicators at once."""
    backend = group._get_backend(torch.device("cuda"))
    backend._group_start()
    try:
        yield
    finally:
        backend._group_end()


def foreach(name: str) -> Callable[..., list[Tensor]]:
    """The operator `name` over lists of tensors, as torch.optim uses it."""
    return getattr(torch, f"_foreach_{name}")


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares memory until either side is written. Torch must own the memory."""
    return torch._lazy_clone(tensor)


def with_memory(tensor: Tensor) -> Tensor:
    """`tensor`, or real zeros if it is a ZeroTensor, as the gradient of `sgn` is. That has no memory."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) if tensor._is_zerotensor() else tensor


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors' storages are one piece of memory. Unlike `data_ptr`, it does not end a `copy_on_write`."""
    return torch._C._data_address(first) == torch._C._data_address(second)  # type: ignore[attr-defined]


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper that a torch.func transform made."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def version(tensor: Tensor) -> int:
    """A count of the in-place operations on `tensor`."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """The `version` of each tensor, read unseen by function modes."""
    with torch._C.DisableTorchFunction():
        return [tensor._version for tensor in tensors]


def keeping_versions(tensors: Iterable[Tensor]) -> Any:
    """A context that gives the tensors their present `version` back on exit."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which `tensor` is a view."""
    return tensor._base


BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@functools.cache
def without_overrides(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, which runs itself instead of handing the call to `__torch_function__`."""
    scope = function.__globals__ | dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` has put a hook on `tensor`."""
    return bool(tensor._backward_hooks)


def in_transform() -> bool:
    """Whether a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def allowing_requires_grad() -> Iterator[None]:
    """Let a function under a transform call `requires_grad_()`, as transformers does for checkpointing."""
    before = torch._C._functorch.get_inplace_requires_grad_allowed()
    torch._C._functorch.set_inplace_requires_grad_allowed(True)
    try:
        yield
    finally:
        torch._C._functorch.set_inplace_requires_grad_allowed(before)


def in_dual_level() -> bool:
    """Whether forward-mode autograd is on, by `torch.autograd.forward_ad` or under `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def in_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint, or hooks of fzero's own, are taking the tensors that autograd saves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and str(getattr(hooks[1], "__module__", "")).startswith(
        ("torch.utils.checkpoint", "fzero.")
    )


def backward_accumulates() -> bool:
    """Whether the running backward pass fills `.grad`, as `.backward()` does and `autograd.grad` does not."""
    return torch.autograd._is_checkpoint_valid()


class plain_operations:
    """Hide fzero's own tensor work from the user's transforms, modes and autocast.

    A step enters this several times for each layer, so it holds torch's guards without their Python wrappers, and
    only those that have something to hide.
    """

    def __enter__(self) -> None:
        self._guards = [guard() for is_needed, guard in _GUARDS if is_needed()]
        for guard in self._guards:
            guard.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self._grad_enabled)
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


class PersistentMode(TorchDispatchMode):
    """A dispatch mode that sees `plain_operations` too."""

    is_plain = False  # whether it is inside one, where a subclass's `__torch_dispatch__` must not run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would wrap each call. Use it only where nothing is compiled

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if torch._C._len_torch_dispatch_stack() > 1:
                stack.enter_context(_disable_current_modes())
                stack.enter_context(self)
            stack.callback(setattr, self, "is_plain", self.is_plain)
            self.is_plain = True
            yield


def _hiding_from_dispatch() -> Any:
    for index in range(torch._C._len_torch_dispatch_stack()):
        if isinstance(mode := torch._C._get_dispatch_stack_at(index), PersistentMode):
            return mode._alone()
    return no_dispatch()


no_dispatch: Callable[[], Any] = torch._C._DisableTorchDispatch  # hides operations from modes and subclasses

_GUARDS: tuple[tuple[Callable[[], Any], Callable[[], Any]], ...] = (
    (torch._C._are_functorch_transforms_active, torch._C._DisableFuncTorch),
    (torch.is_inference_mode_enabled, functools.partial(torch._C._InferenceMode, False)),
    (lambda: True, _hiding_from_dispatch),
    (torch._C._is_any_autocast_enabled, torch._C._DisableAutocast),
    (lambda: True, torch._C.DisableTorchFunction),
)


def without_function_modes(fn: F) -> F:
    """`fn`, unseen by function modes. One costs a Python call even for reading a tensor's attribute."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return fn(*args, **kwargs)

    return cast(F, call)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[bool]:
    """Turn off the hooks of a checkpoint, of `save_on_cpu` and their like. It gives whether there were any."""
    autograd, removed = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        removed.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield bool(removed)
    finally:
        for hooks in reversed(removed):
            autograd._push_saved_tensors_default_hooks(*hooks)


def next_node_number() -> int:
    """The number that autograd gives to the next node it makes on this thread."""
    return torch.autograd._get_sequence_nr()


LEAF_NODE: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]  # its `variable` is the leaf

# The number that autograd gave to a node. On one thread, later nodes have higher numbers.
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")

# A number that is equal for tensors that are views of one storage, and for no others while they live.
storage_number: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def saved_tensors(nodes: Iterable[Node]) -> list[Any]:
    """The slots in which these nodes keep tensors for backward.

    A slot has `.data`, `.unpack_hook` and `.register_hooks(pack, unpack)`. With hooks, its data is what they packed.
    """
    found: list[Any] = []
    for node in nodes:
        for name in _slot_names(type(node)):
            try:
                slots = getattr(node, name)
            except RuntimeError:  # an inner backward pass has freed them
                continue
            if type(slots) is tuple:
                found += slots
            elif slots is not None:
                found.append(slots)
    return found


def set_accumulation_hook(leaf: Tensor, hook: Callable[[Tensor], None]) -> dict[Any, Any]:
    """`leaf.register_post_accumulate_grad_hook(hook)` at a tenth of its cost, for a leaf that has no such hook.

    Clear the result to remove it.
    """
    leaf._post_accumulate_grad_hooks = hooks = OrderedDict({None: hook})
    return hooks


def saved_by(node: Node, name: str, *, unpack: bool = False) -> Any:
    """What a node has saved for backward under `name`, or None.

    A tensor under hooks is None too, since unpacking it may recompute a checkpoint. With `unpack`, torch's own hooks
    are run. Another library's may work only once. A scalar that `remat=` has kept is there to be read.
    """
    slot: Any = getattr(node, f"_raw_saved_{name}", None)
    hook = getattr(slot, "unpack_hook", None)
    if str(getattr(hook, "__module__", "")).startswith("fzero.") and isinstance(slot.data, Tensor):
        return slot.data
    if hook is not None and not (unpack and getattr(hook, "__module__", "").startswith("torch.")):
        return None
    return getattr(node, f"_saved_{name}", None)


def input_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first input of a node's operation that needs a gradient."""
    source, output = next(edge for edge in node.next_functions if edge[0] is not None)
    return tuple(source._input_metadata[output].shape)  # type: ignore[union-attr]


def is_stateless(node: Node) -> bool:
    """Whether `node` is one of torch's own that saves no tensor, as the backward of a view or a cast is."""
    return not isinstance(node, torch.autograd.function.FunctionCtx) and not _slot_names(type(node))


@functools.cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own parameters. Unlike `setattr`, it accepts any tensor."""
    return module._parameters


def without_activation_wrappers(path: str) -> str:
    """A dotted path without the attribute in which torch's checkpoint and offload wrappers keep their module."""
    return path.replace("_checkpoint_wrapped_module.", "")


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What one of torch's wrappers holds: for checkpointing, offload, `torch.compile` or data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    children = dict(module.named_children())
    return children.get("_checkpoint_wrapped_module", children.get("_orig_mod"))


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own buffers."""
    return module._buffers


def module_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's children."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def hook_ids(module: nn.Module) -> tuple[int, ...]:
    """The numbers of a module's forward and backward hooks. No two hooks ever have the same."""
    return *module._forward_pre_hooks, *module._forward_hooks, *module._backward_pre_hooks, *module._backward_hooks


def forward_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes without its hooks for `load_state_dict`, which refer to that very module.

    The state of a composable `checkpoint` is under a name that differs in each process. A flag takes its place.
    """
    attributes: dict[str, Any] = vars(module) | {"_load_state_dict_pre_hooks": OrderedDict()}
    if (api := sys.modules.get(_CHECKPOINT_API)) is not None:
        key = sys.modules[api.contract.__module__].STATE_KEY
        if api.checkpoint.__wrapped__ in attributes.get(key, ()):
            attributes[_IS_CHECKPOINTED] = attributes.pop(key)[api.checkpoint.__wrapped__].enable_hook
    return attributes


def has_composable_checkpoint(module: nn.Module) -> bool:
    return _IS_CHECKPOINTED in forward_attributes(module)


def restore_composable_checkpoint(module: nn.Module) -> None:
    """Give a module that was made from `forward_attributes` the state that its checkpoint's hooks look for."""
    if _IS_CHECKPOINTED in vars(module):
        api = importlib.import_module(_CHECKPOINT_API)
        state = api._CheckpointState()
        state.enable_hook = vars(module).pop(_IS_CHECKPOINTED)
        vars(module)[sys.modules[api.contract.__module__].STATE_KEY] = {api.checkpoint.__wrapped__: state}


_CHECKPOINT_API = "torch.distributed._composable.checkpoint_activation"
_IS_CHECKPOINTED = "_fzero_is_checkpointed"


def set_buffer_table(module: nn.Module, table: dict[str, Any]) -> None:
    """Make `table` the dict that holds a module's own buffers, and that assigning to one writes to."""
    dict.update(table, module._buffers)
    vars(module)["_buffers"] = table


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an operator in `__torch_dispatch__`, with their defaults."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(operator._schema.arguments)
    }


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator in `__torch_dispatch__` changes in place."""
    if not operator._schema.is_mutable:
        return []
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


lazy_clone: Any = torch.ops.aten._lazy_clone.default  # what `copy_on_write` comes down to

# What fake tensors raise if a result depends on values, and if they cannot tell it for any reason.
DEPENDS_ON_VALUES = fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException
NO_OUTLINE = (*DEPENDS_ON_VALUES, fake_tensor.UnsupportedOperatorException)


@functools.cache
def fake_tensor_mode() -> Any:
    """A mode in which new tensors have a shape and a device, and no values."""
    mode = fake_tensor.FakeTensorMode()
    mode.cache_enabled = False  # its caller remembers the results
    return mode


def fake_on_cpu(mode: Any, meta: Tensor) -> Tensor:
    """A fake CPU tensor of that mode, with the geometry of a meta tensor."""
    return fake_tensor.FakeTensor(mode, meta, torch.device("cpu"))


def storage_at(address: int, size: int) -> Any:
    """A CPU storage of memory that something else owns."""
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def forbid_writing(tensor: Tensor) -> None:
    """Make native code raise if it asks for the address at which to write to a tensor's storage."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def has_own_storage(tensor: Tensor) -> bool:
    """Whether `tensor` is dense, and no transform's or `__torch_dispatch__` subclass's wrapper of another."""
    with torch._C.DisableTorchFunction():
        keys = torch._C._dispatch_keys(tensor)
        return (
            torch._C._has_storage(tensor) and not keys.has(torch._C.DispatchKey.Python) and not is_transformed(tensor)
        )


@contextlib.contextmanager
def replacing_composites(rules: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """On this thread, run these functions in place of the composite operators that they name, for CPU tensors."""
    thread = threading.get_ident()

    def choose(name: str, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return (rules[name] if is_ours else getattr(torch.ops.aten, name).default.decompose)(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in rules:
            library.impl(name, functools.partial(choose, name), "AutogradCPU")
        yield


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, p: float, causal: bool, scale: Any, kernel: str
) -> Tensor:
    """`scaled_dot_product_attention` by one of CUDA's kernels: "flash", "efficient" or "math"."""
    aten, operands = torch.ops.aten, (query, key, value)
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(*operands, p, causal, scale=scale)[0]
    if kernel == "efficient":
        bias = None if bias is None else bias.expand(*query.shape[:-1], key.shape[-2])
        return aten._scaled_dot_product_efficient_attention(*operands, bias, True, p, causal, scale=scale)[0]
    has_heads = query.ndim > 2
    return aten._scaled_dot_product_attention_math(*operands, bias, p, causal, scale=scale, enable_gqa=has_heads)[0]

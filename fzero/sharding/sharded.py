"""A tensor whose shards live on the ranks of a mesh."""

import enum
import html
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from fzero import torch_private
from fzero.errors import NotATensorError, UsageError, refuse
from fzero.runtime.backend.collective_check import digest
from fzero.runtime.mesh import Mesh, run
from fzero.runtime.rank import Rank
from fzero.runtime.serialization.pickling import Key, Resident
from fzero.sharding.layout import Layout
from fzero.sharding.offload import Location, OffloadedShard, Shard, loaded, move_to
from fzero.sharding.pictures import picture_of
from fzero.sharding.specs import P
from fzero.tree import Flat


class Mark(enum.Flag):
    """What a leaf's Python type, or its module, said about it before it was sharded."""

    NONE = 0
    FROZEN = enum.auto()  # nn.Parameter(requires_grad=False)
    BUFFER = enum.auto()  # nn.Buffer, which has no other mark
    NO_FP16 = enum.auto()  # its model keeps it in float32 under fp16
    NO_BF16 = enum.auto()
    PACKED = enum.auto()  # a quantised weight, whose bits are not numbers of its dtype

    @property
    def trains(self) -> bool:
        return Mark.FROZEN not in self and Mark.BUFFER not in self

    def forbids(self, dtype: torch.dtype) -> bool:
        """Whether the leaf must not be cast to `dtype`."""
        if Mark.BUFFER in self or Mark.PACKED in self:
            return True
        if dtype == torch.float16:
            return Mark.NO_FP16 in self
        return dtype == torch.bfloat16 and Mark.NO_BF16 in self


KEPT = Mark.NO_FP16 | Mark.NO_BF16
_PRECISION_MARK = "_fzero_precision"  # an attribute of a plain tensor; an int, which `torch.load` accepts


_COMPUTE = "Compute on its shards with fz.tree_map, as in fz.tree_map(lambda a, b: a + b, x, y), or use fz.unshard(x)."
_READ = "Get its values with fz.unshard(x)."
_MAKE_ANOTHER = "It never changes: make a new one with fz.tree_map."
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "divmod": "divmod()"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-", "pos": "+", "invert": "~", "abs": "abs()", "round": "round()"}
# By special method: what the user wrote, and what to use.
# Iteration goes through `__getitem__`, so that `isinstance(x, Iterable)` stays false. `==` and `hash` go by identity.
_REFUSED = {
    **{f"{side}{name}": (sign, _COMPUTE) for name, sign in _ARITHMETIC.items() for side in ("", "r")},
    **{name: (sign, _COMPUTE) for name, sign in (_COMPARISONS | _UNARY).items()},
    **{name: (f"{name}()", _READ) for name in ("float", "int", "complex")},
    "getitem": ("indexing or iteration", "Use fz.unshard(x)[index], or index inside fz.tree_map."),
    "setitem": ("assignment", _MAKE_ANOTHER),
    "contains": ("`in`", _READ),
    "len": ("len()", "Use x.shape[0] for its length, or fz.unshard(x) for a tensor."),  # torch.tensor(x) asks for it
    "array": ("conversion to NumPy", "Use fz.unshard(x).numpy()."),
    "array_ufunc": ("NumPy's functions", _COMPUTE),
}
# A tensor's attributes that programs assign to, and what to use.
_NOT_ASSIGNED = {
    "data": _MAKE_ANOTHER,
    "grad": "Pass gradients to optimizer.update or trainer.apply_gradients.",
    "requires_grad": "Choose the leaves that train with frozen=, in fz.zero or fz.grad.",
}


def _not_a_tensor(leaf: "Sharded", use: str, fix: str) -> NotATensorError:
    return NotATensorError(f"{leaf!r} is not a tensor, and does not support {use}. {fix}")


class _ExplainedType(type):
    """Adds the fix to the class's name in messages. torch.func refuses a `Sharded` before any code of ours runs."""

    def __format__(cls, spec: str) -> str:
        return f"{cls!r} (for derivatives of sharded values, use fz.grad, or fz.grad_through for training steps)"


class Sharded(Resident, metaclass=_ExplainedType):
    """A tensor that is spread over a mesh. It never changes; `fz.unshard` gives its values.

    It has no operators, and raises if it is used as a tensor: compute with `fz.tree_map`. `==` compares identity.

    >>> fz.shard(torch.ones(5, 3), fz.P("data"), mesh)
    Sharded(float32[5, 3], P('data'))
    """

    mesh: Mesh
    dtype: torch.dtype
    _layout: Layout
    _mark: Mark
    _location: Location
    _shard: Shard | None  # None in a handle, and once donated

    def __init__(self) -> None:
        raise UsageError("A Sharded is made by fz.shard or fz.shard_map.")

    @property
    def shape(self) -> torch.Size:
        """The global shape."""
        return torch.Size(self._layout.shape)

    @property
    def spec(self) -> P:
        return self._layout.spec

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    def numel(self) -> int:
        return math.prod(self._layout.shape)

    def __repr__(self) -> str:
        return f"Sharded({describe(self)}, {self.spec}{describe_location(self)})"

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            hint = " It is not a tensor: fz.unshard(tree) gives tensors, and fz.tree_map computes on the shards."
            raise AttributeError(f"A Sharded has no attribute {name!r}.{hint if hasattr(Tensor, name) else ''}")

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _NOT_ASSIGNED:
                raise _not_a_tensor(self, f"assignment to .{name}", _NOT_ASSIGNED[name])
            object.__setattr__(self, name, value)

    def __bool__(self) -> bool:
        raise _not_a_tensor(self, "bool()", "Use fz.unshard(x) for its value, or `x is not None`.")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex):  # False would pass for an answer
            raise _not_a_tensor(self, "comparison with a number", _COMPUTE)
        return NotImplemented

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> str:
        if spec[-1:] in tuple("eEfFgG%"):
            raise _not_a_tensor(self, "formatting as a number", _READ)
        return format(repr(self), spec)

    def _repr_html_(self) -> str:
        return f"<div><code>{html.escape(repr(self))}</code>{picture_of(self._layout)}</div>"

    def _handle(self) -> tuple[Callable[..., Resident], tuple[Any, ...]]:
        return _without_shard, (self._layout, self.dtype, self._mark, self._location)

    def _release(self) -> None:
        mark_donated(self)

    def __deepcopy__(self, memo: Any) -> "Sharded":
        return run(self.mesh, "copy.deepcopy", _copy, self)

    def __copy__(self) -> "Sharded":
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self!r} lives on its mesh and cannot be pickled. Use fz.save, or fz.unshard it first.")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise UsageError(
            f"{getattr(func, '__name__', func)} got a Sharded, which is not a tensor. Use fz.tree_map, fz.unshard or "
            "fz.shard_map; a loss_fn must take it as params or as a const, and not close over it."
        )


def _refusing(use: str, fix: str) -> Callable[..., NoReturn]:
    def refuse_use(leaf: Sharded, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise _not_a_tensor(leaf, use, fix)

    return refuse_use


for _name, _refusal in _REFUSED.items():
    setattr(Sharded, f"__{_name}__", _refusing(*_refusal))


def _without_shard(mesh: Mesh, key: Key, layout: Layout, dtype: torch.dtype, mark: Mark, location: Location) -> Sharded:
    """A `Sharded` that holds no values, as the handle in a program with local workers does."""
    leaf = object.__new__(Sharded)
    # At once, since each assignment would call `__setattr__`.
    vars(leaf).update(mesh=mesh, _key=key, dtype=dtype, _layout=layout, _mark=mark, _location=location, _shard=None)
    return leaf


def from_shard(rank: Rank, shard: Shard, layout: Layout, mark: Mark = Mark.NONE, location: Location = None) -> Sharded:
    """A `Sharded` around a contiguous shard. Nothing else may write to it or read it: a donating step overwrites it."""
    leaf = _without_shard(rank.mesh, rank.new_key(), layout, shard.dtype, mark, location)
    leaf._shard = shard if location is None and isinstance(shard, Tensor) else move_to(rank, shard, location)
    if isinstance(leaf._shard, OffloadedShard):
        leaf._shard.holders[id(leaf)] = leaf
    return leaf


def with_shard(rank: Rank, leaf: Sharded, shard: Shard) -> Sharded:
    """A successor of `leaf`, with other values."""
    return with_shard_at(rank, leaf, shard, leaf._location)


def with_shard_at(rank: Rank, leaf: Sharded, shard: Shard, location: Location) -> Sharded:
    """A successor of `leaf`, with other values, kept at `location`."""
    return from_shard(rank, shard, leaf._layout, leaf._mark, location)


def copy_of(rank: Rank, leaf: Sharded, location: Location) -> Sharded:
    """A copy of `leaf` at `location`, which outlives the donation of `leaf`."""
    shard = stored(leaf)  # an offloaded one never changes, so it needs no copy
    return with_shard_at(rank, leaf, private_copy(shard) if isinstance(shard, Tensor) else shard, location)


def shard_of(leaf: Sharded) -> Tensor:
    """This rank's shard, on its device."""
    return loaded(stored(leaf))


def stored(leaf: Sharded) -> Shard:
    """This rank's shard, where it lives. `require_usable` gives the better error, with the leaf's path."""
    if leaf._shard is None:
        raise UsageError(f"{leaf!r} was donated. Use the state that the step returned.")
    return leaf._shard


def layout_of_leaf(leaf: Sharded) -> Layout:
    return leaf._layout


def location_of(leaf: Any) -> Location:
    return leaf._location if isinstance(leaf, Sharded) else None


def describe_location(leaf: Sharded) -> str:
    """Where an offloaded leaf lives, for a repr. It leaves out the folder's name, which may differ between ranks."""
    if leaf._location is None:
        return ""
    return ", in host memory" if leaf._location == "cpu" else ", on disk"


def mark_donated(leaf: Sharded) -> None:
    """Drop a leaf's shard, as donation does. Any later use of the leaf raises."""
    if isinstance(leaf._shard, OffloadedShard):
        leaf._shard.holders.pop(id(leaf), None)
    leaf._shard = None


def private_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy that holds no more memory than it needs, and shares it until either is written."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    if tensor.is_contiguous() and storage.resizable() and storage.nbytes() == tensor.nbytes and not tensor.is_meta:
        return torch_private.copy_on_write(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def mark_of(leaf: Tensor | Sharded) -> Mark:
    if isinstance(leaf, Sharded):
        return leaf._mark
    if isinstance(leaf, nn.Buffer):
        return Mark.BUFFER
    mark = Mark.PACKED if is_packed(leaf) else Mark(getattr(leaf, _PRECISION_MARK, 0))
    return mark | Mark.FROZEN if isinstance(leaf, nn.Parameter) and not leaf.requires_grad else mark


def is_packed(leaf: Tensor) -> bool:
    """Whether `leaf` may be a quantised weight, such as bitsandbytes' `Params4bit`, which any dtype can store."""
    if not isinstance(leaf, nn.Parameter) or leaf.requires_grad:
        return False
    is_subclass = type(leaf) is not nn.Parameter and issubclass(type(leaf), nn.Parameter)
    has_8_bits = leaf.dtype.itemsize == 1 and leaf.dtype != torch.bool
    return is_subclass or has_8_bits or hasattr(leaf, "quant_state")


def set_precision_mark(tensor: Tensor, mark: Mark) -> None:
    """Note on a plain tensor the part of `mark` that its type cannot say."""
    if value := (mark & (KEPT | Mark.PACKED)).value:
        vars(tensor)[_PRECISION_MARK] = value
    else:
        vars(tensor).pop(_PRECISION_MARK, None)


def marked(tensor: Tensor, mark: Mark) -> Tensor:
    """`tensor` with the type and the attribute from which `mark_of` reads `mark`."""
    if mark is Mark.BUFFER:
        return nn.Buffer(tensor)
    if Mark.FROZEN in mark:
        tensor = nn.Parameter(tensor, requires_grad=False)
    set_precision_mark(tensor, mark)
    return tensor


def describe(leaf: Any) -> str:
    """A leaf's dtype and shape, as in `float32[5, 3]`."""
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"


def are_same(a: Any, b: Any) -> bool:
    """Whether two leaves can stand for one: they are one, or are plain and equal."""
    if a is b or isinstance(a, Sharded) or isinstance(b, Sharded) or isinstance(a, Tensor) != isinstance(b, Tensor):
        return a is b
    return torch.equal(a, b) if isinstance(a, Tensor) else bool(a == b)


def mesh_of(leaves: Iterable[Any]) -> Mesh | None:
    """The mesh of the first sharded leaf, or None if no leaf is sharded."""
    return next((leaf.mesh for leaf in leaves if isinstance(leaf, Sharded)), None)


def distinct(flat: Flat) -> dict[int, Sharded]:
    """The sharded leaves by position, with a tied one at its first place only."""
    leaves = flat.leaves
    return {position: leaves[position] for position in flat.first_places if isinstance(leaves[position], Sharded)}


def identity(flat: Flat) -> str:
    """A short name that is equal on two ranks if they are talking about the same sharded values."""
    keys = [(position, leaf._key) for position, leaf in enumerate(flat.leaves) if isinstance(leaf, Sharded)]
    return f"#{digest(keys) % 2**32:08x}"


def require_usable(rank: Rank, flat: Flat, name: str, *, abstract: bool = False) -> None:
    """Refuse leaves that are on another mesh, were donated, or have no values."""
    shards = [x._shard if x.mesh is rank.mesh else None for x in flat.leaves if isinstance(x, Sharded)]
    if all(shard is not None and not shard.is_meta for shard in shards):
        return
    leaves = {flat.names[position]: leaf for position, leaf in distinct(flat).items()}
    refuse(
        f"{name} has leaves that live on another mesh",
        [path for path, leaf in leaves.items() if leaf.mesh is not rank.mesh],
        "Move them with fz.unshard and fz.shard.",
    )
    refuse(
        f"{name} has leaves that were donated, so their memory now belongs to a later state",
        [path for path, leaf in leaves.items() if leaf._shard is None],
        "Use the state that was returned, keep a copy.deepcopy, or leave donate=False.",
    )
    refuse(
        f"{name} has abstract leaves, which came from meta tensors and have no values",
        [path for path, leaf in leaves.items() if stored(leaf).is_meta and not abstract],
        "Build the model on a real device.",
    )


def _copy(rank: Rank, leaf: Sharded) -> Sharded:
    rank.checker.barrier(f"a copy of {leaf!r}, number {leaf._key}")
    return copy_of(rank, leaf, leaf._location)

"""Under mixed precision, each operation casts the operands that it cannot take as they are.

So float32 batches, and weights that are kept in float32, need no casts in the model, and a value such as a
timestep is not rounded until it meets a weight.

This is not `torch.autocast`, which expects float32 weights. That would round the weights that are kept in float32,
and it has no rule for a norm or an RNN whose weights are in 16 bits.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero import torch_private
from fzero.training.params.guarded import Guarded
from fzero.training.precision import in_mixed_precision

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[[Any, Args, Kwargs], Any]  # runs an operation

# Integers are not cast, and nor is float8, whose values mean nothing without their scale.
_CASTABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def autocast() -> contextlib.AbstractContextManager[Any]:
    """A context that casts at each operation, if the running call has a precision."""
    return _Autocast() if in_mixed_precision() else contextlib.nullcontext()


class _Autocast(TorchFunctionMode):
    """Runs each operation through its rule in `RULES`. torch.compile traces this, so the rules are plain Python."""

    @torch_private.only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in RULES and not (kwargs and "out_dtype" in kwargs):  # with that, its operands differ on purpose
            return RULES[name](func, args, kwargs or {})
        if name in _BACKWARD_NAMES and func in torch_private.BACKWARD_CALLS:
            with self:  # a mode is off while it handles a call, but a checkpoint must recompute with the same casts
                return torch_private.without_overrides(func)(*args, **kwargs or {})
        if name in _TRACED_CALLS:
            args = tuple([_casting(x) if callable(x) else x for x in args])
        return func(*args, **kwargs) if kwargs else func(*args)


def _casting(body: Callable[..., Any]) -> Callable[..., Any]:
    def casting(*args: Any, **kwargs: Any) -> Any:
        with _Autocast():
            return body(*args, **kwargs)

    return casting


def _floats(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in _CASTABLE:
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _floats(value)
    return found


def _operands(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return _floats([*args, *[value for name, value in kwargs.items() if name != "out"]] if kwargs else args)


def cast(value: Any, dtype: torch.dtype, done: list[tuple[Tensor, Tensor]]) -> Any:
    """`value` with its floating-point tensors in `dtype`.

    `done` collects the casts, so that a tensor that is given twice is cast once: attention is faster when its query
    is its key. It is not a dict by `id`, which torch.compile cannot follow.
    """
    if type(value) in (list, tuple):
        return type(value)([cast(item, dtype, done) for item in value])
    if not isinstance(value, Tensor) or value.dtype == dtype or value.dtype not in _CASTABLE:
        return value
    for given, result in done:
        if given is value:
            return result
    done.append((value, value.to(dtype)))
    return done[-1][1]


def _run_in(dtype: torch.dtype, func: Any, args: Args, kwargs: Kwargs) -> Any:
    done: list[tuple[Tensor, Tensor]] = []
    kwargs = {name: value if name == "out" else cast(value, dtype, done) for name, value in kwargs.items()}
    return func(*cast(args, dtype, done), **kwargs)


def _argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _unifying(choose: Callable[[list[Tensor], Args, Kwargs], torch.dtype]) -> Rule:
    """A rule that leaves operands of one dtype alone, and casts any others to the dtype that it chooses."""

    def rule(func: Any, args: Args, kwargs: Kwargs) -> Any:
        operands = _operands(args, kwargs)
        for operand in operands[1:]:
            if operand.dtype != operands[0].dtype:
                return _run_in(choose(operands, args, kwargs), func, args, kwargs)
        return func(*args, **kwargs)

    return rule


def _widest(operands: list[Tensor], *_: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, [operand.dtype for operand in operands])


def _narrowest(operands: list[Tensor], *_: Any) -> torch.dtype:
    dtypes = [operand.dtype for operand in operands]
    return [dtype for dtype in _CASTABLE if dtype in dtypes][0]  # noqa: RUF015


def _first(operands: list[Tensor], *_: Any) -> torch.dtype:
    return operands[0].dtype


def _of_weight(operands: list[Tensor], args: Args, kwargs: Kwargs) -> torch.dtype:
    """The weight's dtype, where the operands are the input, the weight and the bias."""
    return kwargs["weight"].dtype if "weight" in kwargs else operands[1].dtype


def _of_last_matrix(operands: list[Tensor], *_: Any) -> torch.dtype:
    """The dtype of a recurrent layer's weights, which come after its input and its state."""
    return [operand for operand in operands if operand.ndim > 1][-1].dtype


def _of_projections(operands: list[Tensor], args: Args, kwargs: Kwargs) -> torch.dtype:
    weights = [_argument(args, kwargs, 5, "in_proj_weight"), _argument(args, kwargs, 11, "out_proj_weight")]
    return _widest(_floats([*weights, *[kwargs.get(f"{part}_proj_weight") for part in "qkv"]]))


def _of_product(operands: list[Tensor], *_: Any) -> torch.dtype:
    """The dtype of a product, any of whose operands may be the weight.

    It is 16 bits, as under autocast, unless a weight is kept in float32.
    """
    weights = [operand for operand in operands if _is_weight(operand)]
    matrices = [weight for weight in weights if weight.ndim > 1]  # a bias follows its weight
    return _widest(matrices or weights) if weights else _narrowest(operands)


def _is_weight(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():  # it cannot tell the type of a view's base, so any transposed matrix counts
        return isinstance(tensor, Guarded) or (tensor.ndim == 2 and not tensor.is_contiguous())
    tensor = torch.func.debug_unwrap(tensor)
    return isinstance(tensor, Guarded) or isinstance(torch_private.base_of(tensor), Guarded)


def _in_float32(func: Any, args: Args, kwargs: Kwargs) -> Any:
    dtypes = [operand.dtype for operand in _operands(args, kwargs)]
    return _run_in(torch.float64 if torch.float64 in dtypes else torch.float32, func, args, kwargs)


def _widening(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run in float32 an operation whose result needs more range or precision than its 16-bit operand.

    One on weights alone is left as it is, since autograd would keep their float32 copies in full.
    """
    narrow = [x for x in _operands(args, kwargs) if x.dtype.itemsize == 2 and not _is_weight(x)]
    if not narrow:
        return func(*args, **kwargs)
    has_dtype = [value for value in [*args, *kwargs.values()] if isinstance(value, torch.dtype)]
    if has_dtype or kwargs.get("out") is not None:
        return func(*args, **kwargs)
    return _in_float32(func, args, kwargs)


def _norm(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a norm in its widest dtype, and return its weight's dtype, as any layer does.

    It subtracts a mean, so its input must not be rounded first.
    """
    operands = _operands(args, kwargs)
    if len(operands) < 2:
        return func(*args, **kwargs)
    weight = kwargs["weight"] if kwargs.get("weight") is not None else operands[1]
    return _promoting(func, args, kwargs).to(weight.dtype)


def _batch_norm(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a batch norm in the dtype of its statistics, which are updated in place and so must never be cast.

    Its kernels take a 16-bit input beside float32 weights, so that input is left as it is.
    """
    operands = _operands(args, kwargs)
    if len(operands) < 2:
        return func(*args, **kwargs)
    x = operands[0]
    position = 3 if func is torch.batch_norm or func is torch.instance_norm else 1
    statistics = _floats([_argument(args, kwargs, position, "running_mean")])
    dtype = _widest(statistics or operands)
    done = [(x, x)] if x.dtype.itemsize == 2 and dtype == torch.float32 else []
    kwargs = {name: cast(value, dtype, done) for name, value in kwargs.items()}
    return func(*cast(args, dtype, done), **kwargs).to(x.dtype)


_promoting = _unifying(_widest)
_NAMES: dict[Rule, str] = {
    _unifying(_of_weight): """
        linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc prelu""",
    _unifying(_of_last_matrix): "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    _unifying(_of_projections): "multi_head_attention_forward",
    _unifying(_of_product): """
        matmul __matmul__ __rmatmul__ mm bmm mv addmm addbmm baddbmm addmv einsum tensordot inner bilinear
        linalg_matmul linalg_multi_dot linalg_vecdot _grouped_mm embedding_bag""",
    _unifying(_narrowest): "scaled_dot_product_attention",
    _promoting: "dot vdot cross linalg_cross lerp _weight_norm",
    # These write into their first operand, or a copy of it.
    _unifying(_first): """
        index_add index_add_ index_copy index_copy_ index_put index_put_ scatter scatter_ scatter_add scatter_add_
        scatter_reduce scatter_reduce_ masked_scatter masked_scatter_ __setitem__ lerp_ addmm_ baddbmm_""",
    _norm: "layer_norm group_norm rms_norm",
    _batch_norm: "batch_norm instance_norm",
    # As under autocast on CUDA.
    _widening: """
        exp expm1 log log2 log10 log1p pow __pow__ __rpow__ square reciprocal rsqrt sinh cosh tan acos asin erfinv
        softplus softmax softmin log_softmax logsumexp sum prod cumsum cumprod norm linalg_norm linalg_vector_norm
        linalg_matrix_norm normalize renorm cosine_similarity dist""",
    # As under autocast: the losses, and what has no 16-bit kernel on some device.
    _in_float32: """
        cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div ctc_loss poisson_nll_loss
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
        margin_ranking_loss multi_margin_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
        cdist pdist grid_sample quantile nanquantile polar view_as_complex stft trace avg_pool3d
        fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn fft_rfft fft_irfft fft_rfft2 fft_irfft2 fft_rfftn
        fft_irfftn fft_hfft fft_ihfft inverse pinverse cholesky_inverse cholesky_solve svd geqrf ormqr
        linalg_solve linalg_solve_triangular linalg_inv linalg_inv_ex linalg_cholesky linalg_cholesky_ex linalg_qr
        linalg_svd linalg_svdvals linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_lstsq linalg_cond
        linalg_matrix_rank linalg_householder_product""",
}
# By name, so that one entry covers `torch.mm`, `Tensor.mm` and their like.
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
_BACKWARD_NAMES = ("backward", "grad")
# torch.compile turns a checkpoint into one operation, whose body it traces while this mode handles it.
_TRACED_CALLS = ("tag_activation_checkpoint",)

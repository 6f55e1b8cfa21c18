"""Public ops for the work between attention and the loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.backend import runs_on_triton
from ..common.dropout import draw_dropout_seeds
from ..common.registry import Gradient, Grads, Op, select_backend
from ..common.validation import FLOATS, MAX_DIM, MAX_ROWS, check_dropout, check_range, check_tensor, resolve_dtype
from . import torch_impl
from .args import AddNormArgs, AddNormOutputs, LinearArgs, LinearOutputs, RotaryArgs, RotaryOutputs

ACTIVATIONS = ("none", "gelu", "relu", "silu")
MAX_ROTARY_DIM = 512
MAX_FEATURES = 2**15


def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str = "none") -> Tensor:
    """F.linear(activation(x), weight, bias).

    The activation applies to the input, so an MLP is two calls that keep one wide tensor. Neither activation(x) nor
    autocast's copy of the weight is saved for the backward pass.

    Args:
        x: [..., in_features].
        weight: [out_features, in_features].
        bias: [out_features]. Default: None.
        activation: "none" (the default), "gelu", "relu" or "silu".

    Returns:
        [..., out_features], in the inputs' dtype or autocast's.

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype, device or value.
    """
    check_tensor("x", x, FLOATS)
    check_tensor("weight", weight, FLOATS, x.device)
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must have shape [..., in_features] and weight [out_features, in_features], not {list(x.shape)} and "
            f"{list(weight.shape)}"
        )
    out_features, in_features = weight.shape
    check_range("in_features", in_features, 1, MAX_FEATURES)
    check_range("out_features", out_features, 1, MAX_FEATURES)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    bias = _validate_vector("bias", bias, x, out_features)
    dtype = resolve_dtype(x=x, weight=weight) if bias is None else resolve_dtype(x=x, weight=weight, bias=bias)
    (out,) = _linear_op(LinearArgs(_flatten_rows(x), weight, bias, activation, dtype, runs_on_triton(x.device, dtype)))
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out_features)


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    downcast: bool = False,
) -> tuple[Tensor, Tensor]:
    """total = residual + dropout(x), and normed = layer_norm(total) over the last axis. Dtypes may be mixed.

    Args:
        x: [..., dim].
        residual: [..., dim], or None.
        weight: [dim], the LayerNorm's scale. Default: None.
        bias: [dim]. Default: None.
        dropout_p: the dropout probability. Default: 0.
        eps: added to the variance. Default: 1e-5.
        downcast: under autocast, return `normed` in autocast's dtype, for a matmul to read. Default: False.

    Returns:
        (total, normed), both [..., dim], in the wider dtype of x and residual, and under autocast at least float32.

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype, device or value.
    """
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError(f"x must have shape [..., dim], not {list(x.shape)}")
    dim = x.shape[-1]
    check_range("the dim of x", dim, 1, MAX_DIM)
    check_dropout(dropout_p)
    check_eps(eps)
    seeds = draw_dropout_seeds((x.numel() // dim + dim,), x.device) if dropout_p > 0 else None
    return add_layer_norm_with_seeds(x, residual, weight, bias, seeds, dropout_p, eps, downcast)


def add_layer_norm_with_seeds(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_seeds: Tensor | None,
    dropout_p: float,
    eps: float,
    downcast: bool,
) -> tuple[Tensor, Tensor]:
    """`add_layer_norm` of a checked x, with the seeds of its rows and then of its columns."""
    device = x.device
    dim = x.shape[-1]
    total_dtype = x.dtype
    if residual is not None:
        check_tensor("residual", residual, FLOATS, device, x.shape)
        total_dtype = torch.promote_types(total_dtype, residual.dtype)
    normed_dtype = total_dtype
    if torch.is_autocast_enabled(device.type) and total_dtype != torch.float64:
        total_dtype = torch.float32
        normed_dtype = torch.get_autocast_dtype(device.type) if downcast else torch.float32
    rows = _flatten_rows(x)
    args = AddNormArgs(
        rows,
        None if residual is None else _flatten_rows(residual),
        _validate_vector("weight", weight, x, dim),
        _validate_vector("bias", bias, x, dim),
        dropout_seeds,
        dropout_p,
        eps,
        x.dtype,
        None if residual is None else residual.dtype,
        total_dtype,
        normed_dtype,
        runs_on_triton(device, total_dtype),
    )
    total, normed = _add_norm_op(args)
    return (total, normed) if x.dim() == 2 else (total.view(x.shape), normed.view(x.shape))


def apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary positions (Su et al. 2021): rotate each pair of columns (i, i + ceil(head_dim / 2)) by its angle.

    Args:
        q: [tokens, heads, head_dim]. If head_dim is odd, the middle column is unchanged.
        k: the shape and dtype of q.
        cos: [tokens, head_dim // 2], the cosines of the angles. It gets no gradient.
        sin: [tokens, head_dim // 2], their sines. It gets no gradient.

    Returns:
        The rotated (q, k).

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype or device, or cos or sin requires grad.
    """
    check_tensor("q", q, FLOATS)
    if q.dim() != 3:
        raise ValueError(f"q must have shape [tokens, heads, head_dim], not {list(q.shape)}")
    tokens, heads, dim = q.shape
    check_range("head_dim", dim, 1, MAX_ROTARY_DIM)
    check_range("tokens x heads of q", tokens * heads, 0, MAX_ROWS)
    check_tensor("k", k, (q.dtype,), q.device, q.shape)
    check_rotation(cos, sin, q.device, (tokens, dim // 2))
    rotated_q, rotated_k = _rotary_op(RotaryArgs(q, k, cos, sin, runs_on_triton(q.device, q.dtype)))
    return rotated_q, rotated_k


def check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}")


def check_rotation(cos: Tensor, sin: Tensor, device: torch.device, shape: tuple[int, int]) -> None:
    for name, tensor in (("cos", cos), ("sin", sin)):
        check_tensor(name, tensor, FLOATS, device, shape)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} gets no gradient: pass {name}.detach()")


def _flatten_rows(x: Tensor) -> Tensor:
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    check_range("the number of rows in x", rows.shape[0], 0, MAX_ROWS)
    return rows


def _validate_vector(name: str, vector: Tensor | None, x: Tensor, size: int) -> Tensor | None:
    if vector is None:
        return None
    check_tensor(name, vector, FLOATS, x.device, (size,))
    return vector.contiguous()


_rotate = select_backend(torch_impl.rotate, "rotary.rotate")


def _run_rotary_forward(args: RotaryArgs) -> RotaryOutputs:
    q, k = _rotate(args, (args.q, args.k), 1)
    assert q is not None and k is not None
    return RotaryOutputs(q, k)


def _run_rotary_backward(args: RotaryArgs, _: RotaryOutputs, grads: Grads, needs: Sequence[bool]) -> Grads:
    """The transpose of a rotation is its inverse."""
    return _rotate(args, [grad if need else None for grad, need in zip(grads, needs, strict=True)], -1)


_linear_op = Op(
    "linear",
    LinearArgs,
    LinearOutputs,
    select_backend(torch_impl.linear_forward, "linear.forward"),
    LinearArgs.allocate_outputs,
    Gradient(
        3, 1, select_backend(torch_impl.linear_backward, "linear.backward"), LinearArgs.allocate_grads, unused=("out",)
    ),
)
_add_norm_op = Op(
    "add_layer_norm",
    AddNormArgs,
    AddNormOutputs,
    select_backend(torch_impl.add_norm_forward, "norm.forward"),
    AddNormArgs.allocate_outputs,
    Gradient(
        4,
        2,
        select_backend(torch_impl.add_norm_backward, "norm.backward"),
        AddNormArgs.allocate_grads,
        unused=("x", "residual", "normed"),
    ),
)
_rotary_op = Op(
    "rotary",
    RotaryArgs,
    RotaryOutputs,
    _run_rotary_forward,
    RotaryArgs.allocate_outputs,
    Gradient(2, 2, _run_rotary_backward, RotaryArgs.allocate_grads, unused=("q", "k", "rotated_q", "rotated_k")),
)

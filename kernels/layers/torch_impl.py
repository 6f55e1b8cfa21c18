"""The layers in PyTorch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype, matmul_columns, matmul_rows, pad_rows, should_use_onednn
from ..common.dropout import apply_dropout
from ..common.registry import Grads
from .args import AddNormArgs, AddNormOutputs, LinearArgs, LinearOutputs, RotaryArgs

_aten = torch.ops.aten
_ROW_STEP = 128
# Each activation, and its gradient as a function of the output's gradient and the input.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "none": (lambda x: x, lambda grad, x: grad),
    "gelu": (F.gelu, _aten.gelu_backward),
    "relu": (F.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    "silu": (F.silu, _aten.silu_backward),
}


def _cast(x: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    return None if x is None else x.to(dtype).contiguous()


def _pad_for_onednn(rows: Tensor, columns: int) -> Tensor | None:
    """`rows` padded with zeros for a float32 oneDNN matmul, or None if that would not be faster."""
    is_padding_cheap = len(rows) % _ROW_STEP == 0 or len(rows) > 4 * _ROW_STEP
    return pad_rows(rows, _ROW_STEP) if is_padding_cheap and should_use_onednn(rows, columns) else None


def cast_linear_operands(args: LinearArgs) -> tuple[Tensor, Tensor, Tensor | None]:
    activated = _ACTIVATIONS[args.activation][0](args.x)
    return activated.to(args.dtype), args.weight.to(args.dtype), _cast(args.bias, args.dtype)


def linear_forward(args: LinearArgs) -> LinearOutputs:
    activated, weight, bias = cast_linear_operands(args)
    padded = _pad_for_onednn(activated, len(weight))
    if padded is None:
        return LinearOutputs(F.linear(activated, weight, bias))
    return LinearOutputs(matmul_rows(padded, weight, bias).resize_(len(activated), len(weight)))


def linear_backward(args: LinearArgs, _outputs: LinearOutputs, output_grads: Grads, needs: Sequence[bool]) -> Grads:
    (d_out,) = output_grads
    assert d_out is not None
    activate, differentiate = _ACTIVATIONS[args.activation]
    x = args.x
    padded = _pad_for_onednn(d_out, x.shape[1])
    dx = None
    d_weight = None
    if needs[0]:
        weight = args.weight.to(args.dtype)
        d_activated = d_out @ weight if padded is None else matmul_rows(padded, weight.T).resize_(x.shape)
        dx = differentiate(d_activated.to(x.dtype), x).contiguous()
    if needs[1]:
        activated = activate(x).to(args.dtype)
        if padded is not None:
            aligned_count = len(x) // _ROW_STEP * _ROW_STEP
            d_weight = matmul_columns(d_out[:aligned_count], activated[:aligned_count])
            if aligned_count < len(x):
                d_weight.addmm_(d_out[aligned_count:].T, activated[aligned_count:])
        else:
            d_weight = d_out.T @ activated if args.dtype == torch.float32 else matmul_columns(d_out, activated)
    d_bias = d_out.sum(0).to(args.bias.dtype) if args.bias is not None and needs[2] else None
    return dx, _cast(d_weight, args.weight.dtype), d_bias


def _apply_dropout(args: AddNormArgs, x: Tensor) -> Tensor:
    return apply_dropout(x, args.dropout_seeds, args.dropout_p)


def add_norm_forward(args: AddNormArgs) -> AddNormOutputs:
    accumulator_dtype = get_accumulator_dtype(args.total_dtype)
    total = args.x.new_empty(args.x.shape, dtype=args.total_dtype)
    if args.residual is None:
        total.copy_(_apply_dropout(args, args.x))
    else:
        torch.add(args.residual.to(total.dtype), _apply_dropout(args, args.x), out=total)
    weight = _cast(args.weight, accumulator_dtype)
    bias = _cast(args.bias, accumulator_dtype)
    normed, mean, rstd = torch.native_layer_norm(total.to(accumulator_dtype), total.shape[1:], weight, bias, args.eps)
    return AddNormOutputs(total, normed.to(args.normed_dtype), mean, rstd)


def add_norm_backward(args: AddNormArgs, outputs: AddNormOutputs, out_grads: Grads, needs: Sequence[bool]) -> Grads:
    d_total, d_normed = out_grads
    total = outputs.total
    accumulator_dtype = outputs.mean.dtype
    d_sum, d_weight, d_bias = _aten.native_layer_norm_backward(
        torch.zeros_like(total, dtype=accumulator_dtype) if d_normed is None else d_normed.to(accumulator_dtype),
        total.to(accumulator_dtype), total.shape[1:], outputs.mean, outputs.rstd, _cast(args.weight, accumulator_dtype),
        _cast(args.bias, accumulator_dtype), [True, *needs[2:]],
    )  # fmt: skip
    if d_total is not None:
        d_sum += d_total
    # Without dropout, dx and the residual's gradient must still be two tensors.
    dx = (
        _apply_dropout(args, d_sum.to(args.x_dtype, copy=args.dropout_seeds is None and needs[1])) if needs[0] else None
    )
    return (
        dx,
        _cast(d_sum, args.residual_dtype) if needs[1] else None,
        None if args.weight is None else _cast(d_weight, args.weight.dtype),
        None if args.bias is None else _cast(d_bias, args.bias.dtype),
    )


def rotate(args: RotaryArgs, inputs: Grads, direction: int) -> Grads:
    """x * cos + swap_halves(x) * sin, on a token's full row: a CPU is several times slower on half a head."""
    example = next((x for x in inputs if x is not None), None)
    if example is None:
        return inputs
    _, heads, dim = example.shape
    half, remainder = divmod(dim, 2)
    cos = args.cos.to(example.dtype)
    sin = args.sin.to(example.dtype)
    cos = torch.cat([cos, *[cos.new_ones(cos.shape[0], 1)] * remainder, cos] * heads, 1)
    sin = torch.cat([-sin, *[sin.new_zeros(sin.shape[0], 1)] * remainder, sin][::direction] * heads, 1)

    def rotate_tensor(x: Tensor) -> Tensor:
        swapped = torch.cat(x.split([half, 1, half] if remainder else half, -1)[::-1], -1).flatten(1)
        return swapped.mul_(sin).addcmul_(x.flatten(1), cos).view(x.shape)

    return [None if x is None else rotate_tensor(x) for x in inputs]

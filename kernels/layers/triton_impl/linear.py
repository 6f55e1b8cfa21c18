"""A linear layer that casts and activates its operands as it loads them. With a = activation(x):

out = a @ weight.T + bias
dx = (d_out @ weight) * activation'(x),  d_weight = d_out.T @ a,  d_bias = d_out.sum(0)
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...common.devices import choose_dot_precision
from ...common.launch import get_tile_options, launch, split_loop, to_matrix
from ...common.partial_sums import add_partial_sums, allocate_partial_sums
from ...common.registry import Grads
from ...common.tiles import cdiv, choose_tiles
from ..args import LinearArgs, LinearOutputs

# Elements of a row that one step of a matmul takes.
_BLOCK_K = {torch.float32: 32, torch.float16: 64, torch.bfloat16: 64}
# Tiles are listed for layers up to this wide on their narrower side, and for all others.
_NARROW_WIDTH = 128
_WIDE_WIDTH = 256


def forward(args: LinearArgs) -> LinearOutputs:
    outputs = args.allocate_outputs()
    device = args.x.device
    rows = args.x.shape[0]
    out_features, in_features = args.weight.shape
    tiles = choose_tiles("linear_fwd", _get_size_class(args), args.dtype, device)
    launch(
        _linear_fwd_kernel, (cdiv(rows, tiles.block_m) * cdiv(out_features, tiles.block_n),), device,
        to_matrix(args.x), to_matrix(args.weight), args.bias, outputs.out, rows, in_features, out_features,
        ACTIVATION=args.activation, BLOCK_K=_BLOCK_K[args.dtype],
        PRECISION=choose_dot_precision(args.dtype, device, split=True), **get_tile_options(tiles),
    )  # fmt: skip
    return outputs


def backward(args: LinearArgs, outputs: LinearOutputs, output_grads: Grads, needs: Sequence[bool]) -> Grads:
    (d_out,) = output_grads
    assert d_out is not None
    grads = args.allocate_grads(outputs, output_grads, needs)
    rows = args.x.shape[0]
    out_features, in_features = args.weight.shape
    device = d_out.device
    dx, d_weight, d_bias = grads
    block_k = _BLOCK_K[args.dtype]
    tiles = choose_tiles("linear_bwd", _get_size_class(args), args.dtype, device)
    feature_tiles = cdiv(out_features, tiles.block_m)
    column_tiles = cdiv(in_features, tiles.block_n)
    splits, steps = split_loop(feature_tiles * column_tiles, cdiv(rows, block_k), device)
    partial_sums = allocate_partial_sums((d_weight, d_bias), splits)
    weight_end = 0 if d_weight is None else splits * feature_tiles * column_tiles
    bias_end = weight_end + (0 if d_bias is None else splits * feature_tiles)
    launch(
        _linear_bwd_kernel, (bias_end + (0 if dx is None else cdiv(rows, tiles.block_m) * column_tiles),), device,
        to_matrix(args.x), to_matrix(args.weight), to_matrix(d_out), dx, *partial_sums,
        rows, in_features, out_features, weight_end, bias_end, steps,
        ACTIVATION=args.activation, BLOCK_K=block_k, PRECISION=choose_dot_precision(args.dtype, device, split=True),
        **get_tile_options(tiles),
    )  # fmt: skip
    add_partial_sums(partial_sums, (d_weight, d_bias), splits)
    return grads


def _get_size_class(args: LinearArgs) -> int:
    return _NARROW_WIDTH if min(args.weight.shape) <= _NARROW_WIDTH else _WIDE_WIDTH


@triton.jit
def _load_tile(matrix, rows, row_count, columns, column_count):
    """[rows, columns], with 0 outside the matrix."""
    starts = matrix.pointer + rows.to(tl.int64) * matrix.row_stride
    in_bounds = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(starts[:, None] + columns.to(tl.int64)[None, :] * matrix.column_stride, in_bounds, other=0.0)


@triton.jit
def _store_tile(pointer, rows, row_count, columns, column_count, values):
    """Store `values` in a contiguous matrix."""
    pointers = pointer + rows.to(tl.int64)[:, None] * column_count + columns[None, :]
    tl.store(
        pointers, values.to(pointer.dtype.element_ty), (rows < row_count)[:, None] & (columns < column_count)[None, :]
    )


@triton.jit
def _compute_gate(x, ACTIVATION: tl.constexpr):
    """Each activation is x * gate(x)."""
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476) if ACTIVATION == "gelu" else 1 / (1 + tl.exp(-x))


@triton.jit
def _apply_activation(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION != "none":
        x = x.to(tl.float32) * _compute_gate(x.to(tl.float32), ACTIVATION)
    return x


@triton.jit
def _differentiate_activation(grad, x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    else:
        gate = _compute_gate(x, ACTIVATION)
        d_gate = 0.3989422804014327 * tl.exp(-0.5 * x * x) if ACTIVATION == "gelu" else gate * (1 - gate)
        grad *= gate + x * d_gate
    return grad


@triton.jit(do_not_specialize=["row_count"])
def _linear_fwd_kernel(
    x, weight, bias, out, row_count, in_features, out_features,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """out = activation(x) @ weight.T + bias, from [row_count, in_features] to [row_count, out_features].

    A program owns BLOCK_M rows and BLOCK_N columns of out.
    """
    column_tiles = tl.cdiv(out_features, BLOCK_N)
    rows = tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    dtype: tl.constexpr = out.dtype.element_ty
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, in_features, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = _apply_activation(_load_tile(x, rows, row_count, inner, in_features), ACTIVATION).to(
            dtype
        )  # [BLOCK_M, BLOCK_K]
        w = _load_tile(weight, columns, out_features, inner, in_features).to(dtype)  # [BLOCK_N, BLOCK_K]
        acc = tl.dot(a, tl.trans(w), acc, input_precision=PRECISION)
    if bias is not None:
        acc += tl.load(bias + columns, columns < out_features, other=0.0).to(tl.float32)[None, :]
    _store_tile(out, rows, row_count, columns, out_features, acc)


@triton.jit(do_not_specialize=["row_count", "weight_end", "bias_end", "steps"])
def _linear_bwd_kernel(
    x, weight, d_out, dx, weight_sums, bias_sums, row_count, in_features, out_features, weight_end, bias_end, steps,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The three gradients in the module's docstring, in one launch, as each alone would leave most of a GPU idle.

    A program before `weight_end` owns a tile of d_weight, and one before `bias_end` BLOCK_M elements of d_bias: both
    for one split of the rows, `steps` steps. Each of the others owns a tile of dx.
    """
    program = tl.program_id(0)
    dtype: tl.constexpr = d_out.pointer.dtype.element_ty
    feature_tiles = tl.cdiv(out_features, BLOCK_M)
    column_tiles = tl.cdiv(in_features, BLOCK_N)
    if program < bias_end:
        tile = tl.where(program < weight_end, program // column_tiles, program - weight_end)
        features = tile % feature_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
        split = tile // feature_tiles
        begin = split * steps * BLOCK_K
        split_offset = split.to(tl.int64) * out_features
        end = begin + tl.minimum(steps * BLOCK_K, row_count - begin)
        if program < weight_end:
            if weight_sums is not None:
                columns = program % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
                acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
                for start in range(begin, end, BLOCK_K):
                    tokens = start + tl.arange(0, BLOCK_K)
                    dy = _load_tile(d_out, tokens, end, features, out_features)  # [BLOCK_K, BLOCK_M]
                    a = _apply_activation(
                        _load_tile(x, tokens, end, columns, in_features), ACTIVATION
                    )  # [BLOCK_K, BLOCK_N]
                    acc = tl.dot(tl.trans(dy), a.to(dtype), acc, input_precision=PRECISION)
                _store_tile(weight_sums + split_offset * in_features, features, out_features, columns, in_features, acc)
        elif bias_sums is not None:
            sums = tl.zeros([BLOCK_K, BLOCK_M], tl.float32)
            for start in range(begin, end, BLOCK_K):
                sums += _load_tile(d_out, start + tl.arange(0, BLOCK_K), end, features, out_features).to(tl.float32)
            d_bias = tl.sum(sums, 0).to(bias_sums.dtype.element_ty)
            tl.store(bias_sums + split_offset + features, d_bias, features < out_features)
    elif dx is not None:
        rows = (program - bias_end) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = (program - bias_end) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, out_features, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            d_rows = _load_tile(d_out, rows, row_count, inner, out_features)  # [BLOCK_M, BLOCK_K]
            w = _load_tile(weight, inner, out_features, columns, in_features).to(dtype)  # [BLOCK_K, BLOCK_N]
            acc = tl.dot(d_rows, w, acc, input_precision=PRECISION)
        if ACTIVATION != "none":
            acc = _differentiate_activation(
                acc, _load_tile(x, rows, row_count, columns, in_features).to(tl.float32), ACTIVATION
            )
        _store_tile(dx, rows, row_count, columns, in_features, acc)

"""The block ops, forward, in one launch."""

import triton
import triton.language as tl

from ...common.launch import launch
from ...common.tile_ops import standardize_rows
from ...common.tiles import cdiv
from ..args import BlockArgs, BlockOutputs
from .common import (
    choose_constants,
    collect_operands,
    compute_gelu_gate,
    drop_elements,
    load_full_rows,
    load_rotation,
    load_tile,
    load_vector,
    store_full_rows,
    store_tile,
)


def run_forward(args: BlockArgs) -> BlockOutputs:
    outputs = args.allocate_outputs()
    row_count = args.x.shape[0]
    tiles, constants = choose_constants("block_fwd", args, outputs.states)
    operands, threshold = collect_operands(args)
    launch(
        _block_fwd_kernel, (cdiv(row_count, tiles.block_m),), args.x.device,
        args.x, args.attended, operands, outputs, row_count, threshold, **constants,
    )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _block_fwd_kernel(
    inputs, attended, operands, out, row_count, threshold,
    POST_NORM: tl.constexpr, DIM: tl.constexpr, MLP_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The formulas of `fused_mlp_qkv` or, without `attended`, of `fused_norm_qkv`. `out` is a `BlockOutputs`.

    `inputs` and `attended` are [row_count, DIM]. A program owns BLOCK_M rows, and reads every weight once.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = rows < row_count
    columns = tl.arange(0, BLOCK_D)
    total = load_full_rows(inputs, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    if attended is not None:
        branch = _apply_linear(
            load_full_rows(attended, rows, in_bounds, DIM, BLOCK_D), operands.output, columns, columns < DIM, DIM
        )
        total += drop_elements(branch, operands, 0, rows, row_count, threshold, DIM)
        store_full_rows(out.mlp_norm_input, rows, in_bounds, total, DIM)
        normed = _apply_layer_norm(total, operands.mlp_norm, operands.eps, out.states, DIM)
        total = normed if POST_NORM else total
        mlp_input = normed.to(attended.dtype.element_ty)
        store_full_rows(out.mlp_input, rows, in_bounds, mlp_input, DIM)
        branch = _apply_mlp(mlp_input, operands, out.pre_activation, rows, in_bounds, DIM, MLP_DIM, BLOCK_N)
        total += drop_elements(branch, operands, 1, rows, row_count, threshold, DIM)
    elif not POST_NORM:
        total = drop_elements(total, operands, 0, rows, row_count, threshold, DIM)

    OUTPUTS_NORM: tl.constexpr = POST_NORM or out.q is None
    store_full_rows(out.norm_input if OUTPUTS_NORM else out.states, rows, in_bounds, total, DIM)
    normed = _apply_layer_norm(total, operands.norm, operands.eps, out.states, DIM)
    if POST_NORM and attended is None:
        normed = drop_elements(normed, operands, 0, rows, row_count, threshold, DIM)
    if OUTPUTS_NORM:
        store_full_rows(out.states, rows, in_bounds, normed, DIM)
    if out.q is not None:
        qkv_input = normed.to(out.q.dtype.element_ty)
        store_full_rows(out.qkv_input, rows, in_bounds, qkv_input, DIM)
        if operands.cos is None:
            store_full_rows(
                out.q, rows, in_bounds, _apply_linear(qkv_input, operands.query, columns, columns < DIM, DIM), DIM
            )
            store_full_rows(
                out.k, rows, in_bounds, _apply_linear(qkv_input, operands.key, columns, columns < DIM, DIM), DIM
            )
        else:
            rotation = load_rotation(operands, rows, in_bounds, DIM, HEAD_DIM, BLOCK_D)
            _project_and_rotate(qkv_input, operands.query, out.q, rows, in_bounds, rotation, DIM, HEAD_DIM)
            _project_and_rotate(qkv_input, operands.key, out.k, rows, in_bounds, rotation, DIM, HEAD_DIM)
        store_full_rows(
            out.v, rows, in_bounds, _apply_linear(qkv_input, operands.value, columns, columns < DIM, DIM), DIM
        )


@triton.jit
def _apply_linear(values, layer, features, feature_mask, DIM: tl.constexpr):
    """[rows, features] in float32, of a layer with DIM inputs."""
    result = tl.dot(values, tl.trans(load_full_rows(layer.weight, features, feature_mask, DIM, values.shape[1])))
    if layer.bias is not None:
        result += load_vector(layer.bias, features, feature_mask)
    return result


@triton.jit
def _apply_layer_norm(total, layer, eps, states, DIM: tl.constexpr):
    """Normalizes `total` as rounded to the dtype of `states`, which is what the backward pass will read."""
    columns = tl.arange(0, total.shape[1])
    normed, _mean, _rstd = standardize_rows(total.to(states.dtype.element_ty).to(tl.float32), eps, DIM)
    if layer.weight is not None:
        normed *= load_vector(layer.weight, columns, columns < DIM)
    if layer.bias is not None:
        normed += load_vector(layer.bias, columns, columns < DIM)
    return normed


@triton.jit
def _apply_mlp(
    values, operands, pre_activations, rows, in_bounds, DIM: tl.constexpr, MLP_DIM: tl.constexpr, BLOCK_N: tl.constexpr
):
    """contract(gelu(expand(values))), BLOCK_N features at a time."""
    columns = tl.arange(0, values.shape[1])
    acc = tl.zeros(values.shape, tl.float32)
    for start in range(0, MLP_DIM, BLOCK_N):
        features = start + tl.arange(0, BLOCK_N)
        expanded = _apply_linear(values, operands.expand, features, features < MLP_DIM, DIM)  # [BLOCK_M, BLOCK_N]
        store_tile(pre_activations, rows, in_bounds, features, features < MLP_DIM, expanded, MLP_DIM)
        weight = load_tile(operands.contract.weight, columns, columns < DIM, features, features < MLP_DIM, MLP_DIM)
        acc = tl.dot((expanded * compute_gelu_gate(expanded)).to(values.dtype), tl.trans(weight), acc)
    if operands.contract.bias is not None:
        acc += load_vector(operands.contract.bias, columns, columns < DIM)
    return acc


@triton.jit
def _project_and_rotate(values, layer, out, rows, in_bounds, rotation, DIM: tl.constexpr, HEAD_DIM: tl.constexpr):
    """The heads' low and high halves are two matmuls, so one thread holds both columns of a pair."""
    columns, column_mask, cos, sin = rotation
    low = _apply_linear(values, layer, columns, column_mask, DIM)  # [BLOCK_M, BLOCK_D // 2]
    high = _apply_linear(values, layer, columns + HEAD_DIM // 2, column_mask, DIM)
    store_tile(out, rows, in_bounds, columns, column_mask, low * cos - high * sin, DIM)
    store_tile(out, rows, in_bounds, columns + HEAD_DIM // 2, column_mask, high * cos + low * sin, DIM)

"""The block ops, backward: one launch for the rows' gradients, one for the matrices', and one to add partial sums."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import launch
from ...common.partial_sums import reduce_partial_sums
from ...common.registry import Grads
from ...common.tile_ops import differentiate_standardization, standardize_rows
from ...common.tiles import cdiv
from ..args import BlockArgs, BlockOutputs
from .common import (
    Layer,
    choose_constants,
    collect_operands,
    compute_gelu_derivative,
    compute_gelu_gate,
    drop_elements,
    load_full_rows,
    load_rotation,
    load_tile,
    load_vector,
    store_full_rows,
    store_tile,
)
from .weight_grads import LinearGrad, compute_partial_weight_grads


class _OutputGrads(NamedTuple):
    states: Tensor | None
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


class _RowGrads(NamedTuple):
    """What the kernel writes for each row: the inputs' gradients, and the operands of the matrices' gradients."""

    x: Tensor | None
    attended: Tensor | None
    projected: Tensor | None  # the gradients of three linear layers' outputs
    expanded: Tensor | None
    contracted: Tensor | None
    activation: Tensor | None  # not a gradient, but the input of `contract`
    unrotated_q: Tensor | None
    unrotated_k: Tensor | None


def run_backward(args: BlockArgs, outputs: BlockOutputs, output_grads: Grads, needs: Sequence[bool]) -> Grads:
    grads = args.allocate_grads(outputs, output_grads, needs)
    output, mlp_norm, expand, contract, norm, query, key, value = map(Layer, grads[2::2], grads[3::2])
    row_count, dim = outputs.states.shape
    tiles, constants = choose_constants("block_bwd", args, outputs.states)
    program_count = cdiv(row_count, tiles.block_m)

    def allocate_like(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else torch.empty_like(tensor)

    def allocate_partial_sums(layer: Layer) -> Layer:
        return Layer(*(None if x is None else x.new_empty(program_count, dim, dtype=torch.float32) for x in layer))

    d_states, *d_qkv = (None if grad is None else grad.contiguous() for grad in output_grads)
    if outputs.qkv_input is not None:
        d_qkv = [torch.zeros_like(outputs.qkv_input) if grad is None else grad for grad in d_qkv]
    unrotated = [None if args.cos is None else allocate_like(grad) for grad in d_qkv[:2]]
    mlp_buffers = map(allocate_like, (args.attended, outputs.pre_activation, args.attended, outputs.pre_activation))
    row_grads = _RowGrads(grads[0], grads[1], *mlp_buffers, *unrotated)
    mlp_norm_sums = allocate_partial_sums(mlp_norm)
    norm_sums = allocate_partial_sums(norm)
    operands, threshold = collect_operands(args)
    launch(
        _block_bwd_kernel, (program_count,), outputs.states.device,
        operands, outputs, _OutputGrads(d_states, *d_qkv), row_grads, mlp_norm_sums, norm_sums, row_count, threshold,
        **constants,
    )  # fmt: skip

    dq, dk = d_qkv[:2] if args.cos is None else unrotated
    linear_grads = [
        LinearGrad(inputs, d_outputs, *layer)
        for layer, inputs, d_outputs in (
            (output, args.attended, row_grads.projected),
            (expand, outputs.mlp_input, row_grads.expanded),
            (contract, row_grads.activation, row_grads.contracted),
            (query, outputs.qkv_input, dq),
            (key, outputs.qkv_input, dk),
            (value, outputs.qkv_input, d_qkv[2]),
        )
        if inputs is not None and d_outputs is not None and (layer.weight is not None or layer.bias is not None)
    ]
    linear_pairs = compute_partial_weight_grads(linear_grads, dim) if linear_grads else []
    reduce_partial_sums(linear_pairs, zip((*mlp_norm_sums, *norm_sums), (*mlp_norm, *norm), strict=True))
    return grads


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _block_bwd_kernel(
    operands, saved, d_out, grads, mlp_norm_sums, norm_sums, row_count, threshold,
    POST_NORM: tl.constexpr, DIM: tl.constexpr, MLP_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The forward kernel's steps in reverse. `saved` is its `BlockOutputs`, and `grads` a `_RowGrads`.

    A program owns BLOCK_M rows of [row_count, DIM], and one row of the partial sums of the norms' gradients.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = rows < row_count
    OUTPUTS_NORM: tl.constexpr = saved.norm_input is not None
    HAS_MLP: tl.constexpr = MLP_DIM > 0

    d_normed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if d_out.q is not None:
        if operands.cos is None:
            d_normed = _add_input_grad(
                d_normed, load_full_rows(d_out.q, rows, in_bounds, DIM, BLOCK_D), operands.query, DIM
            )
            d_normed = _add_input_grad(
                d_normed, load_full_rows(d_out.k, rows, in_bounds, DIM, BLOCK_D), operands.key, DIM
            )
        else:
            rotation = load_rotation(operands, rows, in_bounds, DIM, HEAD_DIM, BLOCK_D)
            d_normed = _add_rotated_input_grad(
                d_normed, d_out.q, grads.unrotated_q, operands.query, rows, in_bounds, rotation, DIM, HEAD_DIM
            )
            d_normed = _add_rotated_input_grad(
                d_normed, d_out.k, grads.unrotated_k, operands.key, rows, in_bounds, rotation, DIM, HEAD_DIM
            )
        d_normed = _add_input_grad(
            d_normed, load_full_rows(d_out.v, rows, in_bounds, DIM, BLOCK_D), operands.value, DIM
        )
    if OUTPUTS_NORM and d_out.states is not None:
        d_normed += load_full_rows(d_out.states, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)
    if POST_NORM and not HAS_MLP:
        d_normed = drop_elements(d_normed, operands, 0, rows, row_count, threshold, DIM)
    norm_input = saved.norm_input if OUTPUTS_NORM else saved.states
    d_total = _differentiate_layer_norm(
        d_normed, norm_input, operands.norm, norm_sums, operands.eps, rows, in_bounds, DIM
    )
    if not OUTPUTS_NORM and d_out.states is not None:
        d_total += load_full_rows(d_out.states, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)

    if HAS_MLP:
        dtype: tl.constexpr = grads.contracted.dtype.element_ty
        d_contracted = drop_elements(d_total, operands, 1, rows, row_count, threshold, DIM).to(dtype)
        store_full_rows(grads.contracted, rows, in_bounds, d_contracted, DIM)
        d_normed = d_total if POST_NORM else tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        d_normed = _differentiate_mlp(
            d_normed, d_contracted, operands, saved, grads, rows, in_bounds, DIM, MLP_DIM, BLOCK_N
        )
        d_norm_input = _differentiate_layer_norm(
            d_normed, saved.mlp_norm_input, operands.mlp_norm, mlp_norm_sums, operands.eps, rows, in_bounds, DIM
        )
        d_total = d_norm_input if POST_NORM else d_total + d_norm_input
        store_full_rows(grads.x, rows, in_bounds, d_total, DIM)
        d_projected = drop_elements(d_total, operands, 0, rows, row_count, threshold, DIM).to(dtype)
        store_full_rows(grads.projected, rows, in_bounds, d_projected, DIM)
        if grads.attended is not None:
            d_attended = _add_input_grad(tl.zeros([BLOCK_M, BLOCK_D], tl.float32), d_projected, operands.output, DIM)
            store_full_rows(grads.attended, rows, in_bounds, d_attended, DIM)
    else:
        dx = d_total if POST_NORM else drop_elements(d_total, operands, 0, rows, row_count, threshold, DIM)
        store_full_rows(grads.x, rows, in_bounds, dx, DIM)


@triton.jit
def _add_input_grad(acc, d_outputs, layer, DIM: tl.constexpr):
    """acc + d_outputs @ weight, of a [DIM, DIM] layer."""
    features = tl.arange(0, d_outputs.shape[1])
    return tl.dot(d_outputs, load_full_rows(layer.weight, features, features < DIM, DIM, acc.shape[1]), acc)


@triton.jit
def _add_rotated_input_grad(
    acc, d_rotated, d_unrotated, layer, rows, in_bounds, rotation, DIM: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """As `_add_input_grad`, after rotating the gradient back. That gradient is written to `d_unrotated`."""
    columns, column_mask, cos, sin = rotation
    low = load_tile(d_rotated, rows, in_bounds, columns, column_mask, DIM).to(tl.float32)  # [BLOCK_M, BLOCK_D // 2]
    high = load_tile(d_rotated, rows, in_bounds, columns + HEAD_DIM // 2, column_mask, DIM).to(tl.float32)
    for HIGH in tl.static_range(2):
        half = (high * cos - low * sin if HIGH else low * cos + high * sin).to(d_rotated.dtype.element_ty)
        features = columns + HIGH * (HEAD_DIM // 2)
        store_tile(d_unrotated, rows, in_bounds, features, column_mask, half, DIM)
        acc = tl.dot(half, load_full_rows(layer.weight, features, column_mask, DIM, acc.shape[1]), acc)
    return acc


@triton.jit
def _differentiate_layer_norm(d_normed, inputs, layer, partial_sums, eps, rows, in_bounds, DIM: tl.constexpr):
    """Returns the gradient of the norm's input, and writes this program's partial sums of its parameters' gradients."""
    columns = tl.arange(0, d_normed.shape[1])
    total = load_full_rows(inputs, rows, in_bounds, DIM, d_normed.shape[1]).to(tl.float32)
    # An eps of 0 would make a row past the end NaN, and with it the sums.
    z, _mean, rstd = standardize_rows(total, tl.where(in_bounds, eps, 1.0), DIM)
    offsets = tl.program_id(0).to(tl.int64) * DIM + columns
    if partial_sums.weight is not None:
        tl.store(partial_sums.weight + offsets, tl.sum(d_normed * z, 0), columns < DIM)
    if partial_sums.bias is not None:
        tl.store(partial_sums.bias + offsets, tl.sum(d_normed, 0), columns < DIM)
    if layer.weight is not None:
        d_normed *= load_vector(layer.weight, columns, columns < DIM)
    return differentiate_standardization(d_normed, z, rstd, DIM)


@triton.jit
def _differentiate_mlp(
    acc, d_contracted, operands, saved, grads, rows, in_bounds, DIM: tl.constexpr, MLP_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """acc plus the gradient of the MLP's input, BLOCK_N features at a time."""
    columns = tl.arange(0, acc.shape[1])
    for start in range(0, MLP_DIM, BLOCK_N):
        features = start + tl.arange(0, BLOCK_N)
        feature_mask = features < MLP_DIM
        expanded = load_tile(saved.pre_activation, rows, in_bounds, features, feature_mask, MLP_DIM).to(tl.float32)
        gate = compute_gelu_gate(expanded)  # [BLOCK_M, BLOCK_N]
        weight = load_tile(operands.contract.weight, columns, columns < DIM, features, feature_mask, MLP_DIM)
        d_expanded = (tl.dot(d_contracted, weight) * compute_gelu_derivative(expanded, gate)).to(d_contracted.dtype)
        store_tile(grads.activation, rows, in_bounds, features, feature_mask, expanded * gate, MLP_DIM)
        store_tile(grads.expanded, rows, in_bounds, features, feature_mask, d_expanded, MLP_DIM)
        acc = tl.dot(d_expanded, load_full_rows(operands.expand.weight, features, feature_mask, DIM, acc.shape[1]), acc)
    return acc

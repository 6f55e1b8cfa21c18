"""Dropout, a residual and LayerNorm, in one kernel per pass. With z = (total - mean) * rstd and g = d_normed * weight:

total = residual + keep * x / keep_p,  normed = z * weight + bias
d_residual = d_total + rstd * (g - mean(g) - z * mean(g * z)),  dx = keep * d_residual / keep_p
d_weight = (d_normed * z).sum(0),  d_bias = d_normed.sum(0)
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from ...common import devices
from ...common.dropout import compute_keep_threshold
from ...common.launch import get_row_tile_options, launch, to_matrix
from ...common.partial_sums import add_partial_sums, allocate_partial_sums
from ...common.registry import Grads
from ...common.tile_ops import apply_dropout, differentiate_standardization, load_rows, standardize_rows, store_strided
from ...common.tiles import cdiv
from ..args import AddNormArgs, AddNormOutputs

# Enough to hide the loads' latency. More would only make more partial sums to add up.
_PROGRAMS_PER_MULTIPROCESSOR = 4


def forward(args: AddNormArgs) -> AddNormOutputs:
    outputs = args.allocate_outputs()
    rows, dim = args.x.shape
    options = get_row_tile_options(dim)
    launch(
        _add_norm_fwd_kernel, (cdiv(rows, options["BLOCK_M"]),), args.x.device,
        to_matrix(args.x), to_matrix(args.residual), args.weight, args.bias, args.dropout_seeds, *outputs,
        rows, compute_keep_threshold(args.dropout_p), 1 / (1 - args.dropout_p), float(args.eps), **options,
    )  # fmt: skip
    return outputs


def backward(args: AddNormArgs, outputs: AddNormOutputs, out_grads: Grads, needs: Sequence[bool]) -> Grads:
    grads = args.allocate_grads(outputs, out_grads, needs)
    rows, dim = outputs.total.shape
    device = outputs.total.device
    dx, d_residual, *parameter_grads = grads
    options = get_row_tile_options(dim)
    max_programs = _PROGRAMS_PER_MULTIPROCESSOR * devices.get_device_info(device).multiprocessors
    programs = max(1, min(cdiv(rows, options["BLOCK_M"]), max_programs))
    partial_sums = allocate_partial_sums(parameter_grads, programs)
    launch(
        _add_norm_bwd_kernel, (programs,), device,
        *map(to_matrix, (*out_grads, outputs.total)), outputs.mean, outputs.rstd, args.weight, args.dropout_seeds,
        dx, d_residual, *partial_sums, rows, compute_keep_threshold(args.dropout_p), 1 / (1 - args.dropout_p),
        **options,
    )  # fmt: skip
    add_partial_sums(partial_sums, parameter_grads, programs)
    return grads


@triton.jit
def _load_vector(vector, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[1, BLOCK_D]"""
    columns = tl.arange(0, BLOCK_D)
    return tl.load(vector + columns, columns < DIM, other=0)[None, :]


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _add_norm_fwd_kernel(
    x, residual, weight, bias, dropout_seeds, totals, normed, means, rstds, row_count, threshold, keep_scale, eps,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """total = residual + dropout(x), and normed = layer_norm(total), all [row_count, DIM].

    A program owns BLOCK_M rows.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = rows < row_count
    starts = rows.to(tl.int64) * DIM
    total = load_rows(x, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    total = apply_dropout(total, dropout_seeds, rows, row_count, threshold, keep_scale, DIM)
    if residual is not None:
        total += load_rows(residual, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)
    store_strided(totals + starts, 1, in_bounds, total, DIM)
    # The backward pass will see the total as it was stored.
    total = total.to(totals.dtype.element_ty).to(tl.float32)
    out, mean, rstd = standardize_rows(total, eps, DIM)
    if weight is not None:
        out *= _load_vector(weight, DIM, BLOCK_D).to(tl.float32)
    if bias is not None:
        out += _load_vector(bias, DIM, BLOCK_D).to(tl.float32)
    store_strided(normed + starts, 1, in_bounds, out, DIM)
    tl.store(means + rows, mean, in_bounds)
    tl.store(rstds + rows, rstd, in_bounds)


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _add_norm_bwd_kernel(
    d_totals, d_normed, totals, means, rstds, weight, dropout_seeds, dx, d_residual, weight_sums, bias_sums,
    row_count, threshold, keep_scale, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """The gradients in the module's docstring. Those of x and the residual are [row_count, DIM].

    Of n programs, each owns every n-th tile of BLOCK_M rows, and one partial sum of d_weight and of d_bias.
    """
    weight_acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    bias_acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_M), tl.num_programs(0)):
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        in_bounds = rows < row_count
        starts = rows.to(tl.int64) * DIM
        grad = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        if d_normed is not None:
            mean = tl.load(means + rows, in_bounds, other=0.0)[:, None]  # [BLOCK_M, 1]
            rstd = tl.load(rstds + rows, in_bounds, other=0.0)  # [BLOCK_M]
            z = (load_rows(totals, rows, in_bounds, DIM, BLOCK_D).to(tl.float32) - mean) * rstd[:, None]
            g = load_rows(d_normed, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)  # [BLOCK_M, BLOCK_D]
            weight_acc += g * z
            bias_acc += g
            if weight is not None:
                g *= _load_vector(weight, DIM, BLOCK_D).to(tl.float32)
            grad = differentiate_standardization(g, z, rstd, DIM)
        if d_totals is not None:
            grad += load_rows(d_totals, rows, in_bounds, DIM, BLOCK_D).to(tl.float32)
        if d_residual is not None:
            store_strided(d_residual + starts, 1, in_bounds, grad, DIM)
        if dx is not None:
            d_input = apply_dropout(grad, dropout_seeds, rows, row_count, threshold, keep_scale, DIM)
            store_strided(dx + starts, 1, in_bounds, d_input, DIM)
    _store_partial_sum(weight_sums, weight_acc, DIM)
    _store_partial_sum(bias_sums, bias_acc, DIM)


@triton.jit
def _store_partial_sum(partial_sums, acc, DIM: tl.constexpr):
    if partial_sums is not None:
        columns = tl.arange(0, acc.shape[1])
        pointers = partial_sums + tl.program_id(0) * DIM + columns
        tl.store(pointers, tl.sum(acc, 0).to(partial_sums.dtype.element_ty), columns < DIM)

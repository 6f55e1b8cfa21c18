"""The gradients of several linear layers' parameters, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common import devices
from ...common.launch import get_tile_options, launch
from ...common.tile_ops import mask_if
from ...common.tiles import cdiv, choose_tiles

_ROWS_PER_STEP = 64
_MIN_STEPS_PER_SPLIT = 4
# Elements of weight gradients that one multiprocessor holds. More splits would mostly add partial sums to read back.
_ELEMENTS_PER_MULTIPROCESSOR = 128 * 128


class LinearGrad(NamedTuple):
    """A layer's operands, and the gradients to fill. All are contiguous, and their widths are multiples of 16."""

    inputs: Tensor  # [rows, in_features]
    d_outputs: Tensor  # [rows, out_features]
    weight: Tensor | None
    bias: Tensor | None


class _LayerTask(NamedTuple):
    inputs: Tensor
    d_outputs: Tensor
    weight_sums: Tensor  # [splits, out_features, in_features]
    bias_sums: Tensor  # [splits, out_features]
    in_features: int
    out_features: int


def compute_partial_weight_grads(layers: Sequence[LinearGrad], dim: int) -> list[tuple[Tensor, Tensor | None]]:
    """Returns (partial sums, gradient) for each weight and bias. `dim` selects the tiles."""
    example = layers[0].inputs
    row_count = example.shape[0]
    device = example.device
    tiles = choose_tiles("block_weight_grads", dim, example.dtype, device)
    shapes = [(layer.d_outputs.shape[1], layer.inputs.shape[1]) for layer in layers]
    tile_count = sum(cdiv(height, tiles.block_m) * cdiv(width, tiles.block_n) for height, width in shapes)
    capacity = (
        devices.get_device_info(device).multiprocessors
        * _ELEMENTS_PER_MULTIPROCESSOR
        // (tiles.block_m * tiles.block_n)
    )
    step_count = cdiv(row_count, _ROWS_PER_STEP)
    steps_per_split = max(_MIN_STEPS_PER_SPLIT, cdiv(step_count, max(1, capacity // tile_count)))
    split_count = cdiv(step_count, steps_per_split)
    tasks = []
    pairs = []
    for layer, (height, width) in zip(layers, shapes, strict=True):
        weight_sums = example.new_empty(split_count, height, width, dtype=torch.float32)
        bias_sums = example.new_empty(split_count, height, dtype=torch.float32)
        tasks.append(_LayerTask(layer.inputs, layer.d_outputs, weight_sums, bias_sums, width, height))
        pairs += [(weight_sums, layer.weight), (bias_sums, layer.bias)]
    launch(
        _weight_grads_kernel, (tile_count, split_count), device,
        tuple(tasks), row_count, steps_per_split, BLOCK_K=_ROWS_PER_STEP, **get_tile_options(tiles),
    )  # fmt: skip
    return pairs


@triton.jit(do_not_specialize=["row_count", "steps_per_split"])
def _weight_grads_kernel(
    tasks, row_count, steps_per_split, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """weight_sums[split] = d_outputs.T @ inputs and bias_sums[split] = d_outputs.sum(0), over one split of the rows.

    See `_LayerTask` for the shapes. A program owns a BLOCK_M x BLOCK_N tile of one layer's weight, for one split.
    """
    inputs, d_outputs, weight_sums, bias_sums, in_features, out_features = tasks[0]
    tile = tl.program_id(0)
    remaining = tl.program_id(0)
    for index in tl.static_range(1, len(tasks)):
        remaining -= tl.cdiv(tasks[index - 1].out_features, BLOCK_M) * tl.cdiv(tasks[index - 1].in_features, BLOCK_N)
        if remaining >= 0:
            inputs, d_outputs, weight_sums, bias_sums, in_features, out_features = tasks[index]
            tile = remaining
    column_tiles = tl.cdiv(in_features, BLOCK_N)
    features = tile // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    feature_mask = features < out_features
    column_mask = columns < in_features

    begin = tl.program_id(1) * steps_per_split * BLOCK_K
    end = begin + tl.minimum(steps_per_split * BLOCK_K, row_count - begin)
    tl.assume(end > begin)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # The tensor cores sum the bias's gradient too, so that no operand passes through the registers.
    bias_acc = tl.zeros([BLOCK_M, 16], tl.float32)
    ones = tl.full([BLOCK_K, 16], 1, inputs.dtype.element_ty)
    for start in range(begin, end, BLOCK_K):
        rows = (start + tl.arange(0, BLOCK_K))[:, None]
        dy = tl.load(
            d_outputs + rows.to(tl.int64) * out_features + features[None, :],
            (rows < end) & feature_mask[None, :],
            other=0.0,
        )
        x = tl.load(
            inputs + rows.to(tl.int64) * in_features + columns[None, :], (rows < end) & column_mask[None, :], other=0.0
        )
        acc = tl.dot(tl.trans(dy), x, acc)
        bias_acc = tl.dot(tl.trans(dy), ones, bias_acc)
    out_rows = tl.program_id(1).to(tl.int64) * out_features + features
    tl.store(
        weight_sums + out_rows[:, None] * in_features + columns[None, :],
        acc,
        feature_mask[:, None] & column_mask[None, :],
    )
    tl.store(bias_sums + out_rows, tl.sum(bias_acc, 1) / 16, mask_if(feature_mask, tile % column_tiles == 0))

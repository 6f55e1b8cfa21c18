"""What the block's forward and backward kernels share. All matrices are contiguous."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common.dropout import compute_keep_threshold
from ...common.intrinsics import approximate_tanh
from ...common.launch import Matrix, TupleSentinel, get_tile_options, to_matrix
from ...common.tile_ops import LOG2_E, apply_dropout
from ...common.tiles import Tiles, choose_tiles, get_tile_width
from ..args import BlockArgs


class Layer(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None


class BlockOperands(NamedTuple):
    output: Layer
    mlp_norm: Layer
    expand: Layer
    contract: Layer
    norm: Layer
    query: Layer
    key: Layer
    value: Layer
    cos: Matrix | None
    sin: Matrix | None
    dropout_seeds: Tensor | None
    keep_scale: float
    eps: float
    end: TupleSentinel = None


def collect_operands(args: BlockArgs) -> tuple[BlockOperands, int]:
    """Returns the operands and the dropout threshold."""
    operands = BlockOperands(
        Layer(args.output_matrix, args.output_bias), Layer(args.mlp_norm_weight, args.mlp_norm_bias),
        Layer(args.expand_matrix, args.expand_bias), Layer(args.contract_matrix, args.contract_bias),
        Layer(args.norm_weight, args.norm_bias), Layer(args.query_matrix, args.query_bias),
        Layer(args.key_matrix, args.key_bias), Layer(args.value_matrix, args.value_bias),
        to_matrix(args.cos), to_matrix(args.sin), args.dropout_seeds, 1 / (1 - args.dropout_p), args.eps,
    )  # fmt: skip
    return operands, compute_keep_threshold(args.dropout_p)


def choose_constants(kernel: str, args: BlockArgs, states: Tensor) -> tuple[Tiles, Mapping[str, Any]]:
    """A kernel's tiles, and its compile-time arguments. BLOCK_N is the step over the MLP's features."""
    dim = states.shape[1]
    tiles = choose_tiles(kernel, dim, args.dtype, states.device)
    return tiles, {
        "POST_NORM": args.post_norm,
        "DIM": dim,
        "MLP_DIM": 0 if args.expand_matrix is None else args.expand_matrix.shape[0],
        "HEAD_DIM": 0 if args.cos is None else dim // args.heads,
        # Half of it is still as wide as a matrix instruction.
        "BLOCK_D": max(32, get_tile_width(dim)),
        **get_tile_options(tiles),
    }


@triton.jit
def load_tile(pointer, rows, row_mask, columns, column_mask, WIDTH: tl.constexpr):
    """[rows, columns] of a matrix with rows of WIDTH, and 0 where a mask is false."""
    offsets = rows[:, None] * WIDTH + columns[None, :]
    return tl.load(pointer + offsets, row_mask[:, None] & column_mask[None, :], other=0.0)


@triton.jit
def store_tile(pointer, rows, row_mask, columns, column_mask, values, WIDTH: tl.constexpr):
    """Does nothing if `pointer` is None."""
    if pointer is not None:
        offsets = rows[:, None] * WIDTH + columns[None, :]
        tl.store(pointer + offsets, values.to(pointer.dtype.element_ty), row_mask[:, None] & column_mask[None, :])


@triton.jit
def load_full_rows(pointer, rows, row_mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)
    return load_tile(pointer, rows, row_mask, columns, columns < DIM, DIM)


@triton.jit
def store_full_rows(pointer, rows, row_mask, values, DIM: tl.constexpr):
    columns = tl.arange(0, values.shape[1])
    store_tile(pointer, rows, row_mask, columns, columns < DIM, values, DIM)


@triton.jit
def load_vector(pointer, columns, mask):
    """[1, columns] in float32."""
    return tl.load(pointer + columns, mask, other=0.0).to(tl.float32)[None, :]


@triton.jit
def drop_elements(values, operands, INDEX: tl.constexpr, rows, row_count, threshold, DIM: tl.constexpr):
    """Apply the call's first (INDEX 0) or second (INDEX 1) dropout."""
    if operands.dropout_seeds is not None:
        seeds = operands.dropout_seeds + INDEX * (row_count.to(tl.int64) + DIM)
        values = apply_dropout(values, seeds, rows, row_count, threshold, operands.keep_scale, DIM)
    return values


@triton.jit
def compute_gelu_gate(x):
    """The normal CDF: gelu(x) = x * gate(x). The polynomial is a minimax fit, with an error below 2e-5."""
    square = tl.minimum(x * x, 25.0)
    polynomial = tl.fma(square, tl.fma(square, -0.00031580909, 0.036798266), 0.79771783)
    return tl.fma(approximate_tanh(x * polynomial), 0.5, 0.5)


@triton.jit
def compute_gelu_derivative(x, gate):
    return tl.fma(x * 0.3989422804014327, tl.exp2(x * x * (-0.5 * LOG2_E)), gate)


@triton.jit
def _load_angles(matrix, rows, angles, in_bounds):
    pointers = matrix.pointer + rows[:, None] * matrix.row_stride + angles * matrix.column_stride
    return tl.load(pointers, in_bounds[:, None], 0)


@triton.jit
def load_rotation(operands, rows, in_bounds, DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Returns the columns in the low half of each head, [BLOCK_D // 2], their mask, and their cosines and sines."""
    HALF: tl.constexpr = HEAD_DIM // 2
    pairs = tl.arange(0, BLOCK_D // 2)
    column_mask = pairs < DIM // 2
    angles = (pairs % HALF)[None, :]
    cos = _load_angles(operands.cos, rows, angles, in_bounds)
    sin = _load_angles(operands.sin, rows, angles, in_bounds)
    return pairs // HALF * HEAD_DIM + pairs % HALF, column_mask, cos.to(tl.float32), sin.to(tl.float32)

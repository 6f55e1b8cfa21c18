"""Triton helpers that all kernels share. BLOCK_D is a row's width, DIM, rounded up to a power of two."""

import triton
import triton.language as tl

from . import arithmetic
from .intrinsics import mask_by_bits, zero_below
from .launch import Matrix

LOG2_E = tl.constexpr(arithmetic.LOG2_E)
MINUS_INF = tl.constexpr(float("-inf"))
# The initial value of a running maximum. It is finite, so that a row with nothing visible yet gives no NaN.
LOWEST = tl.constexpr(-2e38)
# In a tensor core's result, these bits of a column index depend on the thread. The others are compile-time constants,
# so an expression that keeps the two apart needs no register for each column.
THREAD_COLUMN_BITS = tl.constexpr(6)


@triton.jit
def mask_if(mask, condition):
    """`mask & condition` for a scalar comparison, to which Triton 3.9's interpreter would give an integer dtype."""
    return tl.where(condition, mask, False)


@triton.jit
def load_or_zero(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, other=0)


@triton.jit
def load_column_values(pointers, mask):
    """[1, columns]: one 32-bit value for each column of a tile of scores, or 0 where `mask`, if given, is false.

    Triton has every warp prefetch all of a vector that is shorter than a program's threads, at 16 instructions for
    128 values. Four copies of the vector are enough for the warps to share the work.
    """
    COUNT: tl.constexpr = pointers.shape[0]
    copies = load_or_zero(tl.broadcast_to(pointers[None, :], [4, COUNT]), None if mask is None else mask[None, :])
    pairs, _others = tl.split(tl.reshape(tl.trans(copies), [COUNT, 2, 2]))
    values, _other = tl.split(pairs)
    return values[None, :]


@triton.jit
def load_strided(starts, stride, mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[rows, BLOCK_D] from each row's first address in `starts`: 0 past DIM, and where `mask`, if given, is false."""
    columns = tl.arange(0, BLOCK_D)
    pointers = starts[:, None] + columns[None, :].to(tl.int64) * stride
    if mask is not None:
        tile = tl.load(pointers, mask[:, None] & (columns < DIM)[None, :], other=0.0)
    elif DIM < BLOCK_D:
        tile = tl.load(pointers, (columns < DIM)[None, :], other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_strided(starts, stride, mask, tile, DIM: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])
    pointers = starts[:, None] + columns[None, :].to(tl.int64) * stride
    tl.store(pointers, tile.to(starts.dtype.element_ty), mask[:, None] & (columns < DIM)[None, :])


@triton.jit
def load_rows(matrix, rows, mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return load_strided(
        matrix.pointer + rows.to(tl.int64) * matrix.row_stride, matrix.column_stride, mask, DIM, BLOCK_D
    )


@triton.jit
def to_padded_matrix(pointer, DIM: tl.constexpr):
    return Matrix(pointer, (DIM + 15) // 16 * 16, 1)


@triton.jit
def load_padded(pointer, rows, mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Load rows that are zero-padded to a multiple of 16. Unpadded rows of 50 would load two bytes at a time."""
    PADDED_DIM: tl.constexpr = (DIM + 15) // 16 * 16
    return load_strided(pointer + rows.to(tl.int64) * PADDED_DIM, 1, mask, PADDED_DIM, BLOCK_D)


@triton.jit
def store_padded(pointer, rows, mask, tile, DIM: tl.constexpr):
    PADDED_DIM: tl.constexpr = (DIM + 15) // 16 * 16
    store_strided(pointer + rows.to(tl.int64) * PADDED_DIM, 1, mask, tile, PADDED_DIM)


@triton.jit
def compute_scores(left, right, PRECISION: tl.constexpr):
    """left @ right.T. A pair of rows gets the same bits at any tile position, which ties and recomputation rely on."""
    if left.dtype == tl.float32 and PRECISION == "ieee" and left.shape[1] >= 128:
        # One running sum of so many terms would lose accuracy. Triton would fold an addition back into one.
        left_even, left_odd = tl.split(tl.reshape(left, [left.shape[0], left.shape[1] // 2, 2]))
        right_even, right_odd = tl.split(tl.reshape(right, [right.shape[0], right.shape[1] // 2, 2]))
        scores = tl.dot(left_even, tl.trans(right_even), input_precision=PRECISION)
        scores -= tl.dot(-left_odd, tl.trans(right_odd), input_precision=PRECISION)
    else:
        scores = tl.dot(left, tl.trans(right), input_precision=PRECISION)
    return scores


@triton.jit
def load_chunk(matrix, rows, mask, start, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[rows, BLOCK_D]: the columns from `start`, with 0 past DIM and where `mask`, if given, is false."""
    columns = (start + tl.arange(0, BLOCK_D))[None, :]
    starts = matrix.pointer + rows.to(tl.int64)[:, None] * matrix.row_stride
    in_bounds = columns < DIM if mask is None else mask[:, None] & (columns < DIM)
    return tl.load(starts + columns.to(tl.int64) * matrix.column_stride, in_bounds, other=0.0)


@triton.jit
def store_chunk(pointer, rows, mask, start, tile, DIM: tl.constexpr):
    """Store `tile` at the columns from `start` of a contiguous [rows, DIM] matrix."""
    columns = (start + tl.arange(0, tile.shape[1]))[None, :]
    tl.store(pointer + rows[:, None] * DIM + columns, tile, mask[:, None] & (columns < DIM))


@triton.jit
def compute_wide_scores(
    left, left_rows, left_mask, right, right_rows, right_mask,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`compute_scores` of rows of two matrices, in the second's dtype, BLOCK_D columns at a time."""
    scores = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        a = load_chunk(left, left_rows, left_mask, start, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
        b = load_chunk(right, right_rows, right_mask, start, DIM, BLOCK_D)  # [BLOCK_N, BLOCK_D]
        if b.dtype == tl.float32 and PRECISION == "ieee":
            # One running sum of all DIM terms would lose accuracy. Triton would fold `+=` back into that.
            scores -= compute_scores(-a.to(b.dtype), b, PRECISION)
        else:
            scores = tl.dot(a.to(b.dtype), tl.trans(b), scores, input_precision=PRECISION)
    return scores


@triton.jit
def mask_excluded(scores, bits, rows, mask, start, item_count, extra_items):
    """`scores`, [rows, SIZE], with -inf at excluded items. Its columns are the items from `start`, a multiple of SIZE.

    bits: a matrix of int32, 32 items per word. `extra_items`, if given, is one more excluded item for each row.
    """
    SIZE: tl.constexpr = scores.shape[1]
    lanes = tl.arange(0, SIZE)
    starts = bits.pointer + rows.to(tl.int64) * bits.row_stride
    words = tl.zeros([rows.shape[0], SIZE], tl.int32)
    for offset in tl.static_range(0, SIZE, 32):
        column = (start + offset) >> 5
        word = tl.load(
            starts + tl.cast(column, tl.int64) * bits.column_stride, mask_if(mask, start + offset < item_count), other=0
        )
        if extra_items is not None:
            word |= tl.where(extra_items >> 5 == column, 1 << (extra_items & 31), 0)
        if SIZE < 32:
            word >>= start & 31
        words = tl.where(lanes[None, :] >= offset, word[:, None], words)
    words >>= (lanes & THREAD_COLUMN_BITS)[None, :]
    return mask_by_bits(scores, words, (1 << (lanes & 31 & ~THREAD_COLUMN_BITS))[None, :])


@triton.jit
def exp2_shifted(scores, factor, shift):
    """exp2(scores * factor - shift), with one multiply-add."""
    # The instruction can negate an operand. Triton's unary minus is a subtraction from 0, which it cannot absorb.
    return tl.exp2(tl.fma(scores, factor, shift * -1.0))


@triton.jit
def update_online_softmax(scores, factor, row_max, row_sum, FUSED: tl.constexpr):
    """One tile of an online softmax of exp2(factor * scores), for factor > 0.

    Returns the tile's weights, the new maximum and sum, and what earlier sums must be rescaled by. FUSED keeps the
    maximum times `factor`, which saves an instruction per score. That product's rounding then stays in the exponent, so
    it suits only maxima far below 2^24.
    """
    if FUSED:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        weights = exp2_shifted(scores, factor, new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2((scores - new_max[:, None]) * factor)
        rescale = tl.exp2((row_max - new_max) * factor)
    return weights, new_max, row_sum * rescale + tl.sum(weights, 1), rescale


@triton.jit
def zero_dropped(values, row_seeds, column_seeds, threshold):
    """`values`, with 0 where dropout removes them: see `dropout.py`. The seeds must broadcast against each other."""
    return zero_below(values, tl.mul(row_seeds | 1, column_seeds, sanitize_overflow=False), threshold)


@triton.jit
def apply_dropout(values, seeds, rows, row_count, threshold, keep_scale, DIM: tl.constexpr):
    """Dropout on whole rows. seeds: [row_count + DIM], those of the rows and then of the columns, or None."""
    if seeds is not None:
        columns = tl.arange(0, values.shape[1])
        row_seeds = tl.load(seeds + rows, rows < row_count, other=0)[:, None]
        column_seeds = tl.load(seeds + row_count + columns, columns < DIM, other=0)[None, :]
        # A product, so that a dropped NaN stays one, as in PyTorch.
        values *= zero_dropped(keep_scale, row_seeds, column_seeds, threshold)
    return values


@triton.jit
def standardize_rows(x, eps, DIM: tl.constexpr):
    """Returns z = (x - mean) * rstd, each row's mean, and rstd = 1 / sqrt(variance + eps). x and z are 0 past DIM."""
    mean = tl.sum(x, 1) / DIM
    centered = tl.where(tl.arange(0, x.shape[1])[None, :] < DIM, x - mean[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered, 1) / DIM + eps)
    return centered * rstd[:, None], mean, rstd


@triton.jit
def differentiate_standardization(dz, z, rstd, DIM: tl.constexpr):
    """The gradient of x in `standardize_rows`. dz is 0 past DIM."""
    return rstd[:, None] * (dz - (tl.sum(dz, 1) / DIM)[:, None] - z * (tl.sum(dz * z, 1) / DIM)[:, None])


@triton.jit
def search_offsets(offsets, sequences, tokens):
    """For each of `tokens`, the last i from 0 to `sequences` with offsets[i] <= token, by binary search."""
    indices = tl.zeros(tokens.shape, tl.int32)
    span = sequences + 1
    while span > 1:
        half = span // 2
        indices += tl.where(tl.load(offsets + indices + half) <= tokens, half, 0)
        span -= half
    return indices

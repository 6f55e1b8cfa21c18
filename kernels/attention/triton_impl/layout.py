"""Token addressing and visibility for the attention kernels.

The kernels tile the token indices (see `AttentionArgs`), so short sequences share a tile and padding is in none. A
program instance owns BLOCK_M tokens of one head: the outer side. Its inner loop steps over the other operand's tokens,
BLOCK_N at a time. There are three layouts:

    full rows:  no offsets and no order. Token i is position i % length of row i // length.
    packed:     offsets and no order. Token i is row i of the input.
    padded:     offsets, and an order that lists the flat positions of the real tokens first, then those of the padding.

Queries and keys share one layout if `AttentionArgs.shared_layout` is set.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.tile_ops import load_or_zero, load_strided, search_offsets, store_strided
from .mask_ranges import load_visible_range

# Rows of a query's statistics. LSE is the log2 of the softmax's denominator, or NaN where one float would hold it too
# coarsely. It is also ROW_MAX * scale * log2(e) + LOG_SUM.
LSE = tl.constexpr(0)
ROW_MAX = tl.constexpr(1)
LOG_SUM = tl.constexpr(2)
# The loops run in phases, by their constant EDGE: 0 for the inner steps and 1 for the edge steps. With candidates there
# is a third, of edge steps over their own keys, so that the scores between candidates of different tiles are skipped.
DIAGONAL = tl.constexpr(2)
_NO_TOKEN = tl.constexpr(2**31 - 1)


class TokenLayout(NamedTuple):
    offsets: tl.tensor | None
    order: tl.tensor | None
    sequences: tl.tensor
    length: tl.tensor
    token_count: tl.tensor
    heads: tl.tensor


class TokenLocation(NamedTuple):
    """The batch rows and positions of some tokens. Addresses are cheap if only `shift` changes between steps."""

    rows: tl.tensor  # [tokens], of the batch
    shift: tl.tensor  # added to every position
    positions: tl.tensor  # [tokens]


class AttentionTile(NamedTuple):
    """The tokens that a program instance owns. All fields but `head` are [BLOCK_M]."""

    head: tl.tensor
    indices: tl.tensor
    location: TokenLocation
    first: tl.tensor  # on the inner side, each token's sequence has the indices [first, end)
    end: tl.tensor
    aligned: tl.tensor  # the index on the inner side that the token is aligned with
    history_end: tl.tensor  # the index there of the sequence's first candidate, or `end`
    active: tl.tensor  # the tokens to compute
    stored: tl.tensor  # the active tokens, and those whose output is 0


class LoopPlan(NamedTuple):
    """Steps over the tokens [start, stop). An inner step is visible to every active token, so it needs no mask."""

    start: tl.tensor
    stop: tl.tensor
    leading: tl.tensor  # edge steps before the inner ones
    inner: tl.tensor
    edges: tl.tensor  # leading and trailing
    row: tl.tensor  # of the batch, for the inner steps


class LoopStep(NamedTuple):
    indices: tl.tensor  # [BLOCK_N]
    location: TokenLocation


@triton.jit
def run_tile(
    run_pass: tl.constexpr, operands, outputs, sequences, length, key_length, tile_size, heads, threshold,
    OWNS_KEYS: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, DIM_V: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Run `run_pass` on the program's tile and, if it returns 1, again with FALLBACK on each sequence separately.

    A masked weight is 0, but 0 times another sequence's NaN is NaN. The fallback pass loads one sequence's tokens only,
    and also uses the arithmetic that is safe for very large scores.
    """
    # A small step keeps the fallback pass from raising the kernel's register count. But if a tile has more columns
    # than rows, its warps split the columns of a step, and need all BLOCK_N.
    STEP: tl.constexpr = 16 if BLOCK_M >= BLOCK_D and BLOCK_M >= BLOCK_V else BLOCK_N
    batch = 1 if operands.offsets is not None and operands.order is None else sequences
    queries = TokenLayout(operands.offsets, operands.order, sequences, length, batch * length, heads)
    if key_length is None:
        keys = TokenLayout(operands.offsets, operands.order, sequences, length, batch * length, heads)
    else:
        keys = TokenLayout(operands.key_offsets, operands.key_order, sequences, key_length, batch * key_length, heads)
    TWO_LAYOUTS: tl.constexpr = key_length is not None
    tile = _find_program_tile(operands, queries, keys, tl.program_id(0), tile_size, OWNS_KEYS, TWO_LAYOUTS, BLOCK_M)
    needs_fallback = run_pass(
        operands,
        outputs,
        queries,
        keys,
        tile,
        threshold,
        False,
        CAUSAL,
        DIM,
        BLOCK_D,
        DIM_V,
        BLOCK_V,
        BLOCK_N,
        PRECISION,
    )
    if needs_fallback > 0:
        # The factor is 1, which the compiler cannot know. Otherwise it keeps the tile in registers in the loops.
        tile = _find_program_tile(
            operands, queries, keys, tl.program_id(0) * needs_fallback, tile_size, OWNS_KEYS, TWO_LAYOUTS, BLOCK_M
        )
        first = tl.min(tl.where(tile.active, tile.first, _NO_TOKEN), 0)
        while first < _NO_TOKEN:
            active = tile.active & (tile.first == first)
            sequence = AttentionTile(
                tile.head,
                tile.indices,
                tile.location,
                tile.first,
                tile.end,
                tile.aligned,
                tile.history_end,
                active,
                active,
            )
            run_pass(
                operands,
                outputs,
                queries,
                keys,
                sequence,
                threshold,
                True,
                CAUSAL,
                DIM,
                BLOCK_D,
                DIM_V,
                BLOCK_V,
                STEP,
                PRECISION,
            )
            first = tl.min(tl.where(tile.active & (tile.first > first), tile.first, _NO_TOKEN), 0)


@triton.jit
def contains_nan(tile, row_sums):
    return tl.max((tile.active & (row_sums != row_sums)).to(tl.int32), 0)


@triton.jit
def _find_program_tile(
    operands,
    queries,
    keys,
    program,
    tile_size,
    OWNS_KEYS: tl.constexpr,
    TWO_LAYOUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    if OWNS_KEYS:
        tile = _compute_tile(
            operands, keys, queries, program, tile_size, queries.heads // operands.group, TWO_LAYOUTS, BLOCK_M
        )
    else:
        tile = _compute_tile(operands, queries, keys, program, tile_size, queries.heads, TWO_LAYOUTS, BLOCK_M)
    return tile


@triton.jit
def _compute_tile(operands, outer, inner, program, tile_size, heads, TWO_LAYOUTS: tl.constexpr, BLOCK_M: tl.constexpr):
    start = program // heads * (BLOCK_M if tile_size is None else tile_size)
    indices = start + tl.arange(0, BLOCK_M)
    in_bounds = indices < (outer.token_count if tile_size is None else tl.minimum(start + tile_size, outer.token_count))
    location = _locate(outer, start, in_bounds, None, BLOCK_M)
    sequence = location.rows.to(tl.int32)
    if operands.bounds is not None:
        # Clamped, so that wrong bounds cannot address other memory.
        first = tl.maximum(tl.load(operands.bounds + indices, in_bounds, other=0), 0)
        end = tl.minimum(tl.load(operands.bounds + outer.token_count + indices, in_bounds, other=0), outer.token_count)
    else:
        if outer.offsets is not None and outer.order is None:
            sequence = search_offsets(outer.offsets, outer.sequences, indices)
        first, end = _load_bounds(outer, sequence)
    active = (first <= indices) & (indices < end)
    if tile_size is not None:
        active &= in_bounds
    aligned = indices
    if TWO_LAYOUTS:
        outer_end = end
        first, end = _load_bounds(inner, tl.minimum(sequence, outer.sequences))
        active = active & (first < end)
        aligned = indices + end - outer_end
    history_end = end
    if operands.candidate_counts is not None:
        count = tl.load(operands.candidate_counts + sequence, sequence < outer.sequences, other=0).to(tl.int32)
        history_end = tl.maximum(end - tl.maximum(count, 0), first)
    head = (program % heads).to(tl.int64)
    return AttentionTile(head, indices, location, first, end, aligned, history_end, active, in_bounds)


@triton.jit
def _load_bounds(layout, sequence):
    """The token indices [first, end) of `sequence`, clamped so that invalid offsets cannot address other memory."""
    if layout.offsets is None:
        first = sequence * layout.length
        end = first + layout.length
    else:
        first = tl.load(layout.offsets + sequence).to(tl.int32)
        end = tl.load(layout.offsets + tl.minimum(sequence + 1, layout.sequences)).to(tl.int32)
    return tl.maximum(first, 0), tl.minimum(end, layout.token_count)


@triton.jit
def get_query_positions(operands, tile):
    """The key index from which a query's distances count. Every candidate directly follows the history."""
    return tile.aligned if operands.candidate_counts is None else tl.minimum(tile.aligned, tile.history_end)


@triton.jit
def compute_visible_range(operands, tile, CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr):
    """For each token of the tile, the inner tokens [low, high) that it is scored with, and whether to read the masks.

    The range of an active token may be empty. That of a candidate query leaves out its own key.
    """
    reads_masks = False
    if operands.ranges is not None:
        low, high, reads_masks = load_visible_range(operands.ranges, tile)
        low, high = _move_empty_ranges(low, high)
    elif OWNS_KEYS:
        low, high = _limit_range(tile, tile.aligned, 1 if CAUSAL else operands.window, operands.window)
        if operands.candidate_counts is not None:
            # A key of the history is visible to all candidates or to none.
            high = tl.where(high > tile.history_end, tile.end, high)
            high = tl.where(tile.aligned >= tile.history_end, tile.aligned + 1, high)
    else:
        positions = get_query_positions(operands, tile)
        low, high = _limit_range(tile, positions, operands.window, 1 if CAUSAL else operands.window)
        if operands.candidate_counts is not None:
            high = tl.minimum(high, tile.history_end)
    return low, high, reads_masks


@triton.jit
def _limit_range(tile, positions, before, after):
    """The part of each sequence that is less than `before` before `positions`, and `after` after. None is no limit."""
    low = tile.first
    high = tile.end
    if before is not None:
        low = positions + 1 - tl.minimum(positions + 1 - low, before)
    if after is not None:
        high = tl.maximum(positions + tl.minimum(high - positions, after), low)
    return low, high


@triton.jit
def compute_diagonal_range(tile):
    """Its own key for each candidate query, and an empty range for any other."""
    is_candidate = tile.active & (tile.aligned >= tile.history_end)
    return _move_empty_ranges(tile.aligned, tile.aligned + is_candidate.to(tl.int32))


@triton.jit
def _move_empty_ranges(low, high):
    """Move them to the end of the others, where they add no step."""
    stop = tl.max(tl.where(low < high, high, 0), 0)
    return tl.where(low < high, low, stop), tl.where(low < high, high, stop)


@triton.jit
def plan_steps(layout, tile, low, high, FALLBACK: tl.constexpr, BLOCK_N: tl.constexpr):
    """Cover the ranges [low, high) of a tile's active tokens with steps. A fallback pass has edge steps only."""
    stop = tl.max(tl.where(tile.active, high, 0), 0)
    start = tl.min(tl.where(tile.active, low, stop), 0)
    leading = tl.zeros_like(start)
    inner = tl.zeros_like(start)
    row = tl.zeros_like(start)
    if not FALLBACK:
        leading = tl.cdiv(tl.max(tl.where(tile.active, low, start), 0) - start, BLOCK_N)
        inner = tl.maximum((tl.min(tl.where(tile.active, high, stop), 0) - start) // BLOCK_N - leading, 0)
        row = (start if layout.order is None else tl.load(layout.order + start, start < stop, other=0)) // layout.length
    return LoopPlan(start, stop, leading, inner, tl.cdiv(stop - start, BLOCK_N) - inner, row)


@triton.jit
def get_step(layout, plan, index, EDGE: tl.constexpr, BLOCK_N: tl.constexpr):
    """The `index`-th inner or edge step of a plan."""
    if EDGE:
        start = plan.start + (index + tl.where(index >= plan.leading, plan.inner, 0)) * BLOCK_N
        location = _locate(layout, start, start + tl.arange(0, BLOCK_N) < plan.stop, None, BLOCK_N)
    else:
        start = plan.start + (index + plan.leading) * BLOCK_N
        location = _locate(layout, start, None, plan.row, BLOCK_N)
    return LoopStep(start + tl.arange(0, BLOCK_N), location)


@triton.jit
def _locate(layout, start, mask, known_row, SIZE: tl.constexpr):
    """The location of SIZE tokens from `start`. `known_row`, if given, is the batch row of them all."""
    rows = tl.zeros([SIZE], tl.int32)
    shift = tl.zeros_like(start)
    positions = tl.arange(0, SIZE)
    if layout.offsets is not None and layout.order is None:
        shift = start
    elif layout.order is None and known_row is not None:
        rows = rows + known_row
        shift = start - known_row * layout.length
    else:
        flat = start + positions if layout.order is None else load_or_zero(layout.order + start + positions, mask)
        rows = flat // layout.length if known_row is None else rows + known_row
        positions = flat - rows * layout.length
    return TokenLocation(rows.to(tl.int64), shift.to(tl.int64), positions.to(tl.int64))


@triton.jit
def get_token_pointers(tensor, location, head):
    """The address of each token's first element in `tensor`, a `TokenTensor`."""
    offsets = location.rows * tensor.batch_stride + location.positions * tensor.position_stride
    return tensor.pointer + head * tensor.head_stride + offsets + location.shift * tensor.position_stride


@triton.jit
def load_tokens(tensor, location, head, mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[tokens, BLOCK_D] of an input, whose rows `align_rows` has padded."""
    return load_strided(
        get_token_pointers(tensor, location, head), tensor.dim_stride, mask, (DIM + 15) // 16 * 16, BLOCK_D
    )


@triton.jit
def store_tokens(tensor, tile, values, DIM: tl.constexpr):
    values = tl.where(tile.active[:, None], values, 0.0)
    store_strided(get_token_pointers(tensor, tile.location, tile.head), tensor.dim_stride, tile.stored, values, DIM)


@triton.jit
def get_stat_pointers(values, row, layout, head, indices):
    """Pointers into `values`, [rows, heads, tokens]."""
    return values + (row * layout.heads + head) * layout.token_count + indices


@triton.jit
def get_key_seed_pointers(operands, queries, keys, head, indices):
    return get_stat_pointers(
        operands.dropout_seeds + queries.heads.to(tl.int64) * queries.token_count, 0, keys, head, indices
    )


@triton.jit
def compute_visibility(tile, step, low, high, EDGE: tl.constexpr):
    """[BLOCK_M, BLOCK_N]: whether a step's token is visible to an active token, by one unsigned comparison."""
    if EDGE:
        counts = tl.where(tile.active, high - low, 0).to(tl.uint32)
        visible = (step.indices[None, :] - low[:, None]).to(tl.uint32) < counts[:, None]
    else:
        visible = tl.broadcast_to(tile.active[:, None], [low.shape[0], step.indices.shape[0]])
    return visible

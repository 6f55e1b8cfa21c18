"""Operations on a tile of attention scores: biases, masking, SiLU weights, and the bias gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.intrinsics import approximate_reciprocal, lookup
from ...common.tile_ops import LOG2_E, LOWEST, MINUS_INF, load_or_zero
from .dense import get_dense_pointers
from .gaps import BUCKETS, compute_cell_indices
from .mask_ranges import add_masks


class TileCoordinates(NamedTuple):
    """The queries, or the keys, of a tile: each field is a column or a row of it."""

    indices: tl.tensor  # token indices on the inner loop's side
    rows: tl.tensor  # of the batch
    positions: tl.tensor
    times: tl.tensor


@triton.jit
def make_coordinates(times, length, indices, location, mask, AXIS: tl.constexpr):
    """The coordinates of one side of a tile. AXIS is that of the other side."""
    positions = location.positions + location.shift
    token_times = positions if times is None else load_or_zero(times + location.rows * length + positions, mask)
    return TileCoordinates(
        tl.expand_dims(indices, AXIS), tl.expand_dims(location.rows, AXIS), tl.expand_dims(positions, AXIS),
        tl.expand_dims(token_times, AXIS),
    )  # fmt: skip


@triton.jit
def replace_indices(coordinates, indices):
    return TileCoordinates(indices, coordinates.rows, coordinates.positions, coordinates.times)


@triton.jit
def apply_bias_and_mask(scores, operands, head, queries, keys, visible, reads_masks, EDGE: tl.constexpr):
    """The scores are not yet scaled, so the bias is divided. An inner step needs no mask."""
    if operands.ranges is not None:  # noqa: SIM102 (the inner condition is known only at run time)
        if reads_masks:
            scores = add_masks(scores, operands, head, queries, keys, visible)
    if operands.dense is not None:
        bias = tl.load(
            get_dense_pointers(operands.dense, queries.rows, head, queries.positions, keys.positions),
            visible,
            other=0.0,
        )
        scores = tl.fma(bias.to(tl.float32), 1 / operands.scale, scores)
    if operands.by_distance is not None:
        table = operands.by_distance
        radius = operands.by_distance.size // 2
        distances = tl.minimum(tl.maximum(queries.indices - keys.indices, -radius), radius)
        bias = lookup(table.pointer + head * table.head_stride + radius, distances)
        scores = tl.fma(bias.to(tl.float32), 1 / operands.scale, scores)
    if operands.by_gap is not None:
        bias = lookup(
            operands.cells.entries + head * operands.cells.head_stride,
            compute_cell_indices(operands.cells, queries.times - keys.times),
        )
        scores = tl.fma(bias, 1 / operands.scale, scores)
    return tl.where(visible, scores, MINUS_INF) if EDGE else scores


@triton.jit
def compute_silu_and_derivative(scores, operands, EDGE: tl.constexpr):
    """SiLU of `scores * scale`, and its derivative. Both are 0 at the -inf of a mask or a bias."""
    gate = approximate_reciprocal(1 + tl.exp2(scores * (operands.scale * -LOG2_E)))
    scores *= operands.scale
    if EDGE or operands.dense is not None or operands.by_distance is not None or operands.by_gap is not None:
        # A NaN remains in the gate.
        scores = tl.maximum(scores, LOWEST)
    silu = scores * gate
    return silu, tl.fma(silu, 1 - gate, gate)


@triton.jit
def add_bias_grads(grads, operands, ds, head, queries, keys, visible):
    """ds: [query, key]. The tables' gradients are added to this program's row of their partial sums."""
    ds = tl.where(visible, ds, 0.0)
    if grads.dense is not None:
        tl.store(get_dense_pointers(grads.dense, queries.rows, head, queries.positions, keys.positions), ds, visible)
    if grads.by_distance is not None:
        size = operands.by_distance.size
        _add_by_distance(grads.by_distance + tl.program_id(0).to(tl.int64) * size, size // 2, ds, queries, keys)
    if grads.by_gap is not None:
        buckets = lookup(operands.cells.buckets, compute_cell_indices(operands.cells, queries.times - keys.times))
        _add_by_bucket(grads.by_gap + tl.program_id(0).to(tl.int64) * operands.by_gap.size, ds, buckets)


@triton.jit
def _add_by_distance(partial_sums, radius, ds, queries, keys):
    """Rotate each row so that a column holds one diagonal, modulo BLOCK_N. Column sums are then diagonal sums."""
    BLOCK_N: tl.constexpr = ds.shape[1]
    lanes = tl.arange(0, BLOCK_N)
    to_first_key = queries.indices - tl.min(keys.indices)  # [BLOCK_M, 1]
    columns = (to_first_key - lanes[None, :]) & (BLOCK_N - 1)
    rotated = tl.gather(ds, columns, 1)  # [BLOCK_M, BLOCK_N]
    distances = to_first_key - columns
    nonzero = tl.max((ds != 0).to(tl.int32), 1, keep_dims=True) > 0  # [BLOCK_M, 1]
    max_distance = tl.max(tl.where(nonzero, to_first_key, -(2**30)))
    min_distance = tl.min(tl.where(nonzero, to_first_key, 2**30)) - (BLOCK_N - 1)
    for first in range(min_distance & -BLOCK_N, max_distance + 1, BLOCK_N):
        diagonals = first + lanes
        sums = tl.sum(tl.where(distances == diagonals[None, :], rotated, 0.0), 0)  # [BLOCK_N]
        # Adds at one address are in a fixed order, with barriers between them, so the result is deterministic.
        tl.debug_barrier()
        tl.atomic_add(
            partial_sums + radius + diagonals, sums, (diagonals > -radius) & (diagonals < radius), sem="relaxed"
        )
        if first <= -radius:
            tl.atomic_add(partial_sums, tl.sum(tl.where(diagonals <= -radius, sums, 0.0)), sem="relaxed")
        if first + BLOCK_N > radius:
            tl.atomic_add(
                partial_sums + 2 * radius,
                tl.sum(tl.where((diagonals >= radius) & (diagonals > -radius), sums, 0.0)),
                sem="relaxed",
            )


@triton.jit
def _add_by_bucket(partial_sums, ds, buckets):
    """Sum ds for each bucket in the tile's range. With ascending timestamps, an off-diagonal tile has few."""
    nonzero = ds != 0
    for bucket in range(tl.min(tl.where(nonzero, buckets, BUCKETS)), tl.max(tl.where(nonzero, buckets, -1)) + 1):
        tl.atomic_add(partial_sums + bucket, tl.sum(tl.where(buckets == bucket, ds, 0.0)), sem="relaxed")


@triton.jit
def clear_table_grads(grads, operands):
    if grads.by_distance is not None:
        _clear_partial_sums(grads.by_distance, operands.by_distance.size)
    if grads.by_gap is not None:
        _clear_partial_sums(grads.by_gap, operands.by_gap.size)


@triton.jit
def _clear_partial_sums(partial_sums, size):
    tl.debug_barrier()
    for start in range(0, size, 256):
        entries = start + tl.arange(0, 256)
        tl.store(partial_sums + tl.program_id(0).to(tl.int64) * size + entries, 0.0, entries < size)
    tl.debug_barrier()

"""Maps a time gap to its bucket, exactly and without a logarithm.

The leading 11 bits of a gap as a float32 (its sign, its exponent and two more) index a cell. A cell spans a factor of
at most 1.25 and a bucket one of 1.35, so at most one bucket starts in a cell. One integer comparison decides on which
side of that start a gap lies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.intrinsics import lookup
from ...common.launch import launch
from ..bias import BUCKET_STARTS, get_bucket_starts

BUCKETS = tl.constexpr(len(BUCKET_STARTS))
_CELLS = tl.constexpr(2048)
_CELL_SHIFT = tl.constexpr(21)
_BLOCK = 8


class GapCells(NamedTuple):
    thresholds: Tensor  # [cells] int64. A gap is on side 1 of its cell if it is below the threshold
    buckets: Tensor  # [cells, 2 sides] int32
    entries: Tensor  # [heads or 1, cells, 2 sides] float32, from the table
    head_stride: int


def build_gap_cells(by_gap: Tensor) -> GapCells:
    (heads, size) = by_gap.shape
    cells = _CELLS.value
    starts = get_bucket_starts(by_gap.device)
    out = GapCells(
        by_gap.new_empty(cells, dtype=torch.int64),
        by_gap.new_empty(cells, 2, dtype=torch.int32),
        by_gap.new_empty(heads, cells, 2, dtype=torch.float32),
        2 * cells * (heads > 1),
    )
    launch(_gap_cells_kernel, (cells // _BLOCK,), by_gap.device, starts, by_gap, out, heads, size, BLOCK=_BLOCK)
    return out


@triton.jit(do_not_specialize=["heads", "size"])
def _gap_cells_kernel(starts, by_gap, out, heads, size, BLOCK: tl.constexpr):
    """Fill in `out`, a `GapCells`: for each cell, the bucket boundary within it and the table entries on either side.

    starts: [BUCKETS] int64, `BUCKET_STARTS`. by_gap: [heads, size]. A program instance owns BLOCK cells.
    """
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    negative = cells >= _CELLS // 2
    lanes = tl.arange(0, 256)
    cell_start = (cells % (_CELLS // 2) << _CELL_SHIFT).to(tl.float32, bitcast=True).to(tl.float64)
    # The cell's smallest integer gap, which may have been rounded up into it.
    min_gap = tl.ceil(cell_start - cell_start / 2**20)  # [BLOCK]
    is_boundary = (lanes > 0) & (lanes < BUCKETS)
    boundaries = tl.load(starts + lanes, is_boundary).to(tl.float64)
    first = tl.sum((is_boundary[None, :] & (boundaries[None, :] <= min_gap[:, None])).to(tl.int32), 1)
    second = tl.minimum(first + 1, BUCKETS - 1)  # [BLOCK]: the buckets of the cell's smaller and larger gaps
    threshold = tl.load(starts + second)
    tl.store(out.thresholds + cells, tl.where(negative, 1 - threshold, threshold))
    sides = tl.arange(0, 2)[None, :]
    buckets = tl.minimum(tl.where(negative[:, None] == (sides == 1), second[:, None], first[:, None]), size - 1)
    indices = 2 * cells[:, None] + sides  # [BLOCK, 2]
    tl.store(out.buckets + indices, buckets)
    for head in range(heads):
        tl.store(out.entries + head * 2 * _CELLS + indices, tl.load(by_gap + head * size + buckets).to(tl.float32))


@triton.jit
def compute_cell_indices(cells, gaps):
    """Each gap's index in `buckets` and in a head's `entries`."""
    cell = (gaps.to(tl.float32).to(tl.uint32, bitcast=True) >> _CELL_SHIFT).to(tl.int32)
    return 2 * cell + (gaps < lookup(cells.thresholds, cell)).to(tl.int32)

"""The negatives that all rows share, laid out for the matmuls."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import get_row_tile_options, launch, to_matrix
from ...common.tile_ops import load_rows, store_padded
from ...common.tiles import Tiles, cdiv, choose_tiles, get_padded_width, get_tile_width
from ..args import LossArgs

# Wider rows are multiplied a chunk at a time. Each chunk of a gradient has a program that recomputes the scores.
_MAX_TILE_WIDTH = 512
_CHUNK_WIDTH = 256
# From this many items, most tiles of 128 x 128 scores hold no row's target.
MIN_ITEMS_FOR_RARE_TARGETS = 2**15


class SharedNegatives(NamedTuple):
    vectors: Tensor  # [count, padded dim]
    bias: Tensor | None  # [count]
    ids: Tensor | None  # [count], ending with -1 for the negatives that are left out; None for the whole table


def choose_matmul_tiles(kernel: str, dim: int, dtype: torch.dtype, device: torch.device) -> tuple[Tiles, int]:
    """A kernel's tiles, and how many columns of a row it holds."""
    width = get_tile_width(dim) if dim <= _MAX_TILE_WIDTH else _CHUNK_WIDTH
    return choose_tiles(kernel, width, dtype, device), width


def has_rare_targets(args: LossArgs) -> bool:
    """Whether the loops should branch to their target comparison, rather than make it in every step."""
    return args.negatives is None and args.table.shape[0] >= MIN_ITEMS_FOR_RARE_TARGETS


@triton.constexpr_function
def get_fallback_step(block_m: int, block_n: int) -> int:
    """Small, so that the fallback does not raise the register count. A short tile's warps need all its columns."""
    return min(block_n, 32) if block_m >= 64 else block_n


def gather_shared_negatives(args: LossArgs, ids: Tensor | None) -> SharedNegatives:
    """The rows `ids` of the table and the bias, or all rows. The table itself serves if it has the right layout."""
    table = args.table if args.table_copy is None else args.table_copy
    item_count, dim = args.table.shape
    if ids is None and dim % 16 == 0 and table.dtype == args.dtype and table.is_contiguous():
        return SharedNegatives(table, args.bias, None)
    count = item_count if ids is None else ids.shape[0]
    options = get_row_tile_options(dim)
    bias = args.bias if args.bias is None or ids is None else args.allocate_floats(count)
    negatives = SharedNegatives(table.new_empty(count, get_padded_width(dim), dtype=args.dtype), bias, ids)
    launch(
        _negatives_kernel, (cdiv(count, options["BLOCK_M"]),), table.device,
        to_matrix(table), args.bias, negatives, count, **options,
    )  # fmt: skip
    return negatives


@triton.jit(do_not_specialize=["count"])
def _negatives_kernel(table, bias, out, count, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr):
    """out.vectors = table[out.ids], [count, padded DIM], and out.bias = bias[out.ids], with 0 at the id -1.

    A program owns BLOCK_M negatives.
    """
    indices = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = indices < count
    ids = indices if out.ids is None else tl.load(out.ids + indices, in_bounds, other=-1)
    is_active = in_bounds if out.ids is None else ids >= 0
    vectors = load_rows(table, ids, is_active, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    store_padded(out.vectors, indices, in_bounds, vectors, DIM)
    if bias is not None and out.ids is not None:
        tl.store(out.bias + indices, tl.load(bias + ids, is_active, other=0.0), in_bounds)

"""The table's gradient under a sampled loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import get_row_tile_options, launch, to_matrix
from ...common.tile_ops import load_rows
from ...common.tiles import cdiv
from .. import torch_impl
from ..args import LossArgs


def scatter_rows(args: LossArgs, vectors: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
    """`torch_impl.scatter_rows` with atomic adds. Deterministic mode uses the PyTorch version instead."""
    if torch.are_deterministic_algorithms_enabled():
        return torch_impl.scatter_rows(args, vectors, ids, factors)
    item_count, dim = args.table.shape
    sums = factors.new_zeros(item_count, dim)
    options = get_row_tile_options(dim)
    launch(
        _scatter_kernel, (cdiv(ids.numel(), options["BLOCK_M"]),), sums.device,
        to_matrix(vectors), ids, factors, sums, ids.numel(), ids.shape[1], **options,
    )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["pair_count", "k"])
def _scatter_kernel(
    vectors, ids, factors, sums, pair_count, k, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr
):
    """sums[ids[row, j]] += factors[row, j] * vectors[row], unless the id is -1. ids and factors are [rows, k].

    A program owns BLOCK_M (row, j) pairs.
    """
    first = tl.program_id(0).to(tl.int64) * BLOCK_M
    pairs = first + tl.arange(0, BLOCK_M)
    # One 64-bit division for the program, and 32-bit ones for its pairs.
    rows = first // k + ((first % k).to(tl.int32) + tl.arange(0, BLOCK_M)) // k
    items = tl.load(ids + pairs, pairs < pair_count, other=-1)  # [BLOCK_M]
    factor = tl.load(factors + pairs, pairs < pair_count, other=0.0)  # [BLOCK_M]
    # Ignored rows and padding have the factor 0. They all name one item, whose atomics would serialize.
    is_active = (items >= 0) & (factor != 0)
    terms = load_rows(vectors, rows, is_active, DIM, BLOCK_D).to(tl.float32) * factor[:, None]  # [BLOCK_M, BLOCK_D]
    columns = tl.arange(0, BLOCK_D)[None, :]
    pointers = sums + items.to(tl.int64)[:, None] * DIM + columns
    tl.atomic_add(pointers, terms, is_active[:, None] & (columns < DIM), sem="relaxed")

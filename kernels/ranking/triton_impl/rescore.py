"""Scores of one group of items for one user, without the tensor cores. These are the scores that top-k returns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.launch import launch, to_matrix
from ...common.tile_ops import MINUS_INF, load_chunk
from ...common.tiles import cdiv, get_tile_width
from ..args import GROUP_SIZE, RankingOperands

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)
_MAX_CHUNK_WIDTH = 64


def get_chunk_constants(dim: int) -> dict[str, int]:
    return {"DIM": dim, "BLOCK_D": min(get_tile_width(dim), _MAX_CHUNK_WIDTH)}


def rescore_groups(operands: RankingOperands, groups: Tensor, item_count: int, dim: int) -> Tensor:
    """[users, n * GROUP]: the scores of `groups`, [users, n]. Those of the group -1 are -inf."""
    user_count, groups_per_user = groups.shape
    scores = groups.new_empty(user_count, groups_per_user * GROUP_SIZE, dtype=torch.float32)
    launch(
        _rescore_kernel, (groups.numel(),), groups.device,
        operands, groups, scores, groups_per_user, user_count, item_count, **get_chunk_constants(dim),
    )  # fmt: skip
    return scores


def compute_group_norms(table: Tensor) -> Tensor:
    """[groups]: the largest Euclidean norm among each group's items."""
    item_count, dim = table.shape
    norms = table.new_empty(cdiv(item_count, GROUP_SIZE), dtype=torch.float32)
    constants = get_chunk_constants(dim)
    launch(_group_norms_kernel, (len(norms),), table.device, to_matrix(table), norms, item_count, **constants)
    return norms


@triton.jit
def is_excluded(bits, user_count, user, item, mask):
    words = tl.load(bits + (item >> 5).to(tl.int64) * user_count + user, mask, other=0)
    return (words >> (item & 31).to(tl.int32)) & 1 != 0


@triton.jit
def score_group(operands, user, group, user_count, item_count, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """[GROUP], with -inf for an item that is excluded, is not in the table, or scores NaN."""
    user = user + tl.arange(0, 1)
    items = group * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)
    valid = (items >= 0) & (items < item_count)
    products = tl.zeros([_GROUP_SIZE, BLOCK_D], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        h = load_chunk(operands.hidden, user, None, start, DIM, BLOCK_D).to(tl.float32)  # [1, BLOCK_D]
        products = tl.fma(load_chunk(operands.table, items, valid, start, DIM, BLOCK_D).to(tl.float32), h, products)
    scores = tl.sum(products, 1)
    if operands.bias is not None:
        scores += tl.load(operands.bias + items, valid, other=0.0)
    if operands.bits is not None:
        valid &= ~is_excluded(operands.bits, user_count, user, items, valid)
    return tl.where(valid & (scores == scores), scores, MINUS_INF)


@triton.jit
def compute_largest_norm(matrix, rows, mask, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """The largest Euclidean norm of those `rows` that hold no NaN. The constant covers squares that underflow."""
    squares = tl.zeros([rows.shape[0], BLOCK_D], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        values = load_chunk(matrix, rows, mask, start, DIM, BLOCK_D)
        squares = tl.fma(values, values, squares)
    sums = tl.sum(squares, 1)
    return tl.sqrt(tl.max(tl.where(sums == sums, sums, 0.0), 0)) + 1e-16


@triton.jit(do_not_specialize=["groups_per_user", "user_count", "item_count"])
def _rescore_kernel(
    operands, groups, scores, groups_per_user, user_count, item_count, DIM: tl.constexpr, BLOCK_D: tl.constexpr
):
    """scores[user, j] = hidden[user] @ table[items of groups[user, j]].T + bias, [GROUP_SIZE].

    A program owns one entry of `groups`, [users, groups_per_user].
    """
    entry = tl.program_id(0)
    group_scores = score_group(
        operands, entry // groups_per_user, tl.load(groups + entry), user_count, item_count, DIM, BLOCK_D
    )
    tl.store(scores + entry.to(tl.int64) * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE), group_scores)


@triton.jit(do_not_specialize=["item_count"])
def _group_norms_kernel(table, norms, item_count, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """norms[group] = the largest norm of the group's rows of `table`, [item_count, DIM]. A program owns one group."""
    items = tl.program_id(0) * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)
    tl.store(norms + tl.program_id(0), compute_largest_norm(table, items, items < item_count, DIM, BLOCK_D))

"""Ranking in Triton. Only a count, or each group's maximum score, is written to global memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.devices import choose_dot_precision, has_tf32
from ...common.launch import Matrix, get_tile_options, launch, split_loop, to_matrix
from ...common.tile_ops import (
    MINUS_INF,
    compute_scores,
    compute_wide_scores,
    load_chunk,
    load_or_zero,
    load_rows,
    mask_excluded,
    mask_if,
)
from ...common.tiles import cdiv, choose_tiles, get_tile_width
from ..args import GROUP_SIZE, MISS, RankingInputs, RankingOperands
from ..boosts import find_best_with_boosts
from .rescore import compute_group_norms, is_excluded, rescore_groups
from .selection import MAX_FAST_K, count_candidates, select_groups, select_items

# Users x groups in one pass. Each costs 4 bytes for its maximum, and 8 for its exclusion bits.
_GROUPS_PER_PASS = 2**25
_EXCLUSIONS_PER_PROGRAM = 512


class _RankCounts(NamedTuple):
    """All are [users]."""

    targets: Tensor
    target_scores: Tensor
    lower_counts: Tensor  # how many items score less than the target, counting the padding of the last group


def find_best_items(ranking: RankingInputs, k: int) -> tuple[Tensor, Tensor]:
    """Scores and rows of a few items for each user, among which are the k best, in the order of their rows."""
    return _search_table(ranking, k) if ranking.boosts is None else find_best_with_boosts(_search_table, ranking, k)


def _search_table(ranking: RankingInputs, k: int) -> tuple[Tensor, Tensor]:
    """Top-k candidates without boosts. Float32 scores are screened with one TF32 matmul; exact ones take six."""
    item_count, dim = ranking.table.shape
    groups = cdiv(ranking.table.shape[0], GROUP_SIZE)
    outputs = []
    is_screened = ranking.table.dtype == torch.float32 and k <= MAX_FAST_K
    group_norms = compute_group_norms(ranking.table) if is_screened else None
    for _, chunk, operands in _split_into_passes(
        ranking, max(groups, min(count_candidates(k, is_screened), groups) * GROUP_SIZE)
    ):
        maxima = chunk.hidden.new_empty(chunk.hidden.shape[0], groups, dtype=torch.float32)
        _scan_table(chunk, operands, maxima, None, is_screened)
        chosen = select_groups(maxima, k, operands, group_norms)
        outputs.append(select_items(rescore_groups(operands, chosen, item_count, dim), chosen, k))
    if len(outputs) == 1:
        return outputs[0]
    return torch.cat([scores for scores, _ in outputs]), torch.cat([rows for _, rows in outputs])


def count_ranks(ranking: RankingInputs, targets: Tensor) -> Tensor:
    groups = cdiv(ranking.table.shape[0], GROUP_SIZE)
    target_scores = torch.empty_like(targets, dtype=torch.float32)
    lower_counts = torch.zeros_like(targets)
    for users, chunk, operands in _split_into_passes(ranking, 1 if ranking.exclude is None else groups):
        _scan_table(chunk, operands, None, _RankCounts(targets[users], target_scores[users], lower_counts[users]))
    return torch.where(target_scores > -torch.inf, groups * GROUP_SIZE - lower_counts, MISS)


def _split_into_passes(
    ranking: RankingInputs, cost_per_user: int
) -> Iterator[tuple[slice, RankingInputs, RankingOperands]]:
    size = max(16, _GROUPS_PER_PASS // cost_per_user // 16 * 16)
    count = ranking.hidden.shape[0]
    for start in range(0, count, size):
        users = slice(start, start + size)
        chunk = ranking if count <= size else ranking.slice_users(users)
        bits = _build_exclusion_bits(chunk)
        yield users, chunk, RankingOperands(to_matrix(chunk.hidden), to_matrix(chunk.table), chunk.bias, bits)


def _build_exclusion_bits(ranking: RankingInputs) -> Tensor | None:
    if ranking.exclude is None:
        return None
    user_count, per_user = ranking.exclude.shape
    bits = ranking.exclude.new_zeros(2 * cdiv(ranking.table.shape[0], GROUP_SIZE), user_count, dtype=torch.int32)
    grid = (cdiv(user_count * per_user, _EXCLUSIONS_PER_PROGRAM),)
    launch(
        _exclusion_bits_kernel,
        grid,
        bits.device,
        ranking.exclude,
        bits,
        user_count,
        per_user,
        BLOCK=_EXCLUSIONS_PER_PROGRAM,
    )
    return bits


def _scan_table(
    ranking: RankingInputs,
    operands: RankingOperands,
    maxima: Tensor | None,
    counts: _RankCounts | None,
    is_screened: bool = False,
) -> None:
    item_count, dim = ranking.table.shape
    dtype = ranking.table.dtype
    device = ranking.table.device
    # A step is always one group, so a tile's columns are those of the rows that it multiplies at once.
    tiles = choose_tiles("screen" if is_screened else "scan", min(dim, 512), dtype, device)
    precision = "tf32" if is_screened and has_tf32(device) else choose_dot_precision(dtype, device, split=True)
    user_count = ranking.hidden.shape[0]
    user_tiles = cdiv(user_count, tiles.block_m)
    splits, steps = split_loop(user_tiles, cdiv(item_count, GROUP_SIZE), device)
    launch(
        _scan_kernel, (user_tiles, splits), device, operands, maxima, counts, user_count, item_count, steps,
        DIM=dim, BLOCK_D=min(tiles.block_n, get_tile_width(dim)), PRECISION=precision,
        **get_tile_options(tiles._replace(block_n=GROUP_SIZE)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["user_count", "per_user"])
def _exclusion_bits_kernel(exclude, bits, user_count, per_user, BLOCK: tl.constexpr):
    """Sets bit item % 32 of bits[item // 32, user] for each item of `exclude`, [user_count, per_user].

    A program owns BLOCK entries of `exclude`.
    """
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    user = indices // per_user
    item = tl.load(exclude + indices, user < user_count, other=-1)
    tl.atomic_or(bits + (item >> 5) * user_count + user, 1 << (item & 31).to(tl.int32), item >= 0, sem="relaxed")


@triton.jit
def _score_items(operands, h, user, user_count, item, in_bounds, DIM: tl.constexpr, PRECISION: tl.constexpr):
    """[users, items] scores, -inf where not `in_bounds`, if given. `h` is the first chunk of the users' vectors.

    Wide rows are multiplied a chunk at a time, so that a step of items always fits in shared memory.
    """
    BLOCK_D: tl.constexpr = h.shape[1]
    if DIM <= BLOCK_D:
        scores = compute_scores(h, load_rows(operands.table, item, in_bounds, DIM, BLOCK_D), PRECISION)
    else:
        scores = compute_wide_scores(
            operands.hidden, user, user < user_count, operands.table, item, in_bounds, DIM, BLOCK_D, PRECISION
        )
    if operands.bias is not None:
        scores += load_or_zero(operands.bias + item, in_bounds)[None, :]
    return scores if in_bounds is None else tl.where(in_bounds[None, :], scores, MINUS_INF)


@triton.jit(do_not_specialize=["user_count", "item_count", "steps"])
def _scan_kernel(
    operands, maxima, counts, user_count, item_count, steps,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Scores hidden @ table.T + bias, a group of BLOCK_N items at a time, with excluded items at -inf.

    It writes `maxima`, [users, groups], or else `counts`. A program owns BLOCK_M users and one split of the groups:
    `steps` of them.
    """
    first_user = tl.program_id(0) * BLOCK_M
    user = first_user + tl.arange(0, BLOCK_M)
    user_mask = user < user_count
    lanes = tl.arange(0, BLOCK_N)
    h = load_chunk(operands.hidden, user, user_mask, 0, DIM, BLOCK_D)  # [BLOCK_M, BLOCK_D]
    if counts is not None:
        # Targets go through the same matmul as the other items, so that equal items tie.
        target_score = tl.zeros([BLOCK_M], tl.float32)
        for offset in tl.range(0, BLOCK_M, BLOCK_N, num_stages=1):
            target_users = first_user + offset + lanes
            item = tl.load(counts.targets + target_users, target_users < user_count, other=0)
            target_scores = _score_items(
                operands, h, user, user_count, item, target_users < user_count, DIM, PRECISION
            )  # [BLOCK_M, BLOCK_N]
            target_score += tl.sum(tl.where(user[:, None] == target_users[None, :], target_scores, 0.0), 1)
        if operands.bits is not None:
            target = tl.load(counts.targets + user, user_mask, other=0)
            target_score = tl.where(
                is_excluded(operands.bits, user_count, user, target, user_mask), MINUS_INF, target_score
            )
        tl.store(counts.target_scores + user, target_score, mask_if(user_mask, tl.program_id(1) == 0))
        lower_counts = tl.zeros([BLOCK_M], tl.int32)

    groups = tl.cdiv(item_count, BLOCK_N)
    begin = tl.program_id(1) * steps
    end = tl.minimum(begin + steps, groups)
    aligned_end = tl.minimum(end, item_count // BLOCK_N)
    for TAIL in tl.static_range(2):
        for group in tl.range(
            aligned_end if TAIL else begin, end if TAIL else aligned_end, num_stages=1 if TAIL else None
        ):
            group_items = group * BLOCK_N + lanes
            in_bounds = group_items < item_count if TAIL else None
            scores = _score_items(
                operands, h, user, user_count, group_items, in_bounds, DIM, PRECISION
            )  # [BLOCK_M, BLOCK_N]
            if operands.bits is not None:
                scores = mask_excluded(
                    scores, Matrix(operands.bits, 1, user_count), user, user_mask, group * BLOCK_N, item_count, None
                )
            if counts is None:
                best = tl.max(scores, 1)
                tl.store(
                    maxima + user.to(tl.int64) * groups + group, tl.where(best == best, best, MINUS_INF), user_mask
                )
            else:
                lower_counts += tl.sum((scores < target_score[:, None]).to(tl.float32), 1).to(tl.int32)
    if counts is not None:
        tl.atomic_add(counts.lower_counts + user, lower_counts.to(tl.int64), user_mask, sem="relaxed")

"""Top-k of a large float32 table on a CPU, where writing the scores to memory costs as much as computing them.

Tiles of scores stay in cache, and only the maximum of each group of items is kept. The best groups are then rescored.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import matmul_rows
from ..common.tiles import cdiv
from .args import RankingInputs, select_best_columns
from .boosts import score_boosted_items

_MIN_USERS = 64
_MAX_USERS_PER_TILE = 512
_ITEMS_PER_THREAD = 256
_MIN_GROUP_SIZE = 32
_MAX_GROUPS = 2**14
# A shortlist has k items, these, and one for each exclusion up to the maximum.
_EXTRA_ITEMS = 8
_MAX_COUNTED_EXCLUSIONS = 64
# Rescoring an item takes a gather, so screening pays only if it leaves at most this share of the items.
_MAX_RESCORED_SHARE = 1 / 48
_FLOATS_PER_GATHER = 2**20


def can_screen(rankings: Sequence[RankingInputs], k: int) -> bool:
    hidden, table, *_ = rankings[0]
    if not table.is_cpu or table.dtype != torch.float32 or len(hidden) < _MIN_USERS:
        return False
    rescored_count = max(_get_shortlist_length(ranking, k) for ranking in rankings) * _get_group_size(len(table))
    return rescored_count <= _MAX_RESCORED_SHARE * len(table)


def _get_group_size(item_count: int) -> int:
    return _MIN_GROUP_SIZE * cdiv(item_count, _MIN_GROUP_SIZE * _MAX_GROUPS)


def _get_shortlist_length(ranking: RankingInputs, k: int) -> int:
    exclusion_count = 0 if ranking.exclude is None else ranking.exclude.shape[1]
    return k + _EXTRA_ITEMS + min(exclusion_count, _MAX_COUNTED_EXCLUSIONS)


def screen_items(rankings: Sequence[RankingInputs], k: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each of `rankings`, which share `hidden` and `table`: the best scores, their ascending rows, and `is_exact`.

    `is_exact` is false for a user whose list an item outside the shortlist might belong to, as with many ties.
    """
    hidden, table, *_ = rankings[0]
    # This bounds the rounding error of a dot product in any order of summation, twice over, per unit of magnitude.
    relative_error = 4 * (table.shape[1] + 1) * torch.finfo(torch.float32).eps
    max_products = hidden.norm(dim=1) * table.norm(dim=1).max()
    chunk_size = cdiv(len(hidden), cdiv(len(hidden), _MAX_USERS_PER_TILE))
    parts: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in rankings]
    for start in range(0, len(hidden), chunk_size):
        chunks = [ranking.slice_users(slice(start, start + chunk_size)) for ranking in rankings]
        for part, chunk, maxima in zip(parts, chunks, _compute_group_maxima(chunks), strict=True):
            part += _iter_best_of_groups(chunk, maxima, k)
    results = []
    for part in parts:
        scores, rows, bounds = map(torch.cat, zip(*part, strict=True))
        margins = relative_error * (max_products + bounds.abs().nan_to_num(posinf=0))
        results.append((scores, rows, scores.amin(1) > bounds + margins))
    return results


def _compute_group_maxima(rankings: Sequence[RankingInputs]) -> Tensor:
    """[rankings, groups, users]: the maxima of the scores with the bias, before boosts and exclusions."""
    hidden, table, *_ = rankings[0]
    hidden = hidden.contiguous()
    group_size = _get_group_size(len(table))
    groups_per_tile = max(1, _ITEMS_PER_THREAD * torch.get_num_threads() // group_size)
    maxima = hidden.new_empty(len(rankings), cdiv(len(table), group_size), len(hidden))
    for group in range(0, maxima.shape[1], groups_per_tile):
        items = slice(group * group_size, (group + groups_per_tile) * group_size)
        products = matmul_rows(table[items], hidden)
        for index, ranking in enumerate(rankings):
            scores = products
            if ranking.bias is not None:
                scores = torch.add(products, ranking.bias[items, None], out=products if len(rankings) == 1 else None)
            if padding := -len(scores) % group_size:
                scores = F.pad(scores, (0, 0, 0, padding), value=-torch.inf)
            torch.amax(scores.view(-1, group_size, len(hidden)), 1, out=maxima[index, group : group + groups_per_tile])
    return maxima


def _iter_best_of_groups(ranking: RankingInputs, maxima: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield, for a few users at a time, the k best scores and rows, and an upper bound on every unscored item."""
    item_count, dim = ranking.table.shape
    group_size = _get_group_size(item_count)
    length = _get_shortlist_length(ranking, k)
    group_maxima, groups = maxima.T.contiguous().topk(length, sorted=False)
    step = max(1, _FLOATS_PER_GATHER // (length * group_size * dim))
    for start in range(0, len(groups), step):
        users = slice(start, start + step)
        chunk = ranking.slice_users(users)
        items = (groups[users, :, None] * group_size + torch.arange(group_size)).flatten(1)
        rows = items.clamp(max=item_count - 1)
        scores = torch.bmm(chunk.hidden.unsqueeze(1), F.embedding(rows, chunk.table).mT).squeeze(1)
        scores = scores if chunk.bias is None else scores + chunk.bias[rows]
        top_scores, columns = scores.masked_fill_(items != rows, -torch.inf).topk(length, sorted=False)
        shortlist = rows.gather(1, columns)
        boosts = torch.zeros_like(top_scores)
        if chunk.boosted is not None and chunk.boosts is not None:
            shortlist = torch.cat([shortlist, chunk.boosted], 1)
            boosts = torch.cat([boosts, chunk.boosts], 1)
        scores, shortlist = score_boosted_items(chunk._replace(boosted=shortlist, boosts=boosts))
        best = select_best_columns(scores, k)
        # A NaN, which `topk` selects first, makes the bound NaN.
        bounds = torch.maximum(top_scores.amin(1), group_maxima[users].amin(1))
        yield scores.gather(1, best), shortlist.gather(1, best), bounds

"""Amounts that are added to a few of each user's scores."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import add_by_index_
from .args import RankingInputs, select_best_columns

_FLOATS_PER_PASS = 2**25


def sum_by_item(items: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `items`, [users, m], once and ascending, and the sums of their `values`, [users, m, c].

    The shapes are unchanged, so the host need not wait. Padding entries hold -1, and their sums are undefined.
    """
    sorted_items, order = items.sort(1)
    starts = torch.cat([torch.ones_like(sorted_items[:, :1]), (sorted_items[:, 1:] != sorted_items[:, :-1]).long()], 1)
    segments = torch.zeros_like(order).scatter(1, order, starts.cumsum(1) - 1)
    sums = add_by_index_(torch.zeros_like(values), segments, values)
    return torch.full_like(items, -1).scatter(1, segments, items), sums


def search_rows(sorted_items: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """The first index of each of `items` in its row of `sorted_items`, and whether it is there."""
    indices = torch.searchsorted(sorted_items, items.contiguous()).clamp(max=sorted_items.shape[1] - 1)
    return indices, sorted_items.gather(1, indices) == items


def find_best_with_boosts(
    find_best_items: Callable[[RankingInputs, int], tuple[Tensor, Tensor]], ranking: RankingInputs, k: int
) -> tuple[Tensor, Tensor]:
    """`find_best_items` ranks all but the boosted items, which are scored one by one and merged in."""
    assert ranking.boosted is not None
    size = max(1, _FLOATS_PER_PASS // (ranking.boosted.shape[1] * ranking.table.shape[1]))
    chunks = [ranking.slice_users(slice(start, start + size)) for start in range(0, len(ranking.hidden), size)]
    boosted_scores, boosted_items = (torch.cat(x) for x in zip(*map(score_boosted_items, chunks), strict=True))
    exclude = boosted_items if ranking.exclude is None else torch.cat([ranking.exclude, boosted_items], 1)
    scores, items = find_best_items(ranking._replace(exclude=exclude), k)
    items, order = torch.cat([items, boosted_items], 1).sort(1)
    scores = torch.cat([scores, boosted_scores], 1).gather(1, order)
    best = select_best_columns(scores, k)
    return scores.gather(1, best), items.gather(1, best)


def score_boosted_items(ranking: RankingInputs) -> tuple[Tensor, Tensor]:
    """The final scores of the distinct `boosted` items, and those items, ascending between entries of padding."""
    assert ranking.boosted is not None and ranking.boosts is not None
    items, boosts = sum_by_item(ranking.boosted, ranking.boosts.unsqueeze(2))
    rows = items.clamp(min=0)
    is_excluded = items < 0
    vectors = F.embedding(rows, ranking.table).to(boosts.dtype)
    scores = (vectors * ranking.hidden.unsqueeze(1)).sum(2) + boosts.squeeze(2)
    if ranking.bias is not None:
        scores += ranking.bias[rows]
    if ranking.exclude is not None:
        is_excluded |= search_rows(ranking.exclude.sort(1).values, items)[1]
    return scores.masked_fill_(is_excluded | scores.isnan(), -torch.inf), items

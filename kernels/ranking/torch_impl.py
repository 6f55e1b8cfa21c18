"""Ranking in PyTorch, a block of users x items at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import add_by_index_, get_accumulator_dtype, matmul_rows
from ..common.tiles import cdiv
from .args import GROUP_SIZE, MISS, RankingInputs, select_best_columns
from .screening import can_screen, screen_items

_ITEMS_PER_BLOCK = 2**14
# A block is wider for few users, to fill its budget, and for a large k, as every block may change the top k.
_ITEMS_PER_RESULT = 256
_MAX_FLOATS_OF_ITEMS = 2**22
# Fewer scores than this are selected from directly.
_MIN_SCREENED = 2**16
_SCORES_PER_BLOCK = {"cpu": 2**22}
_SCORES_PER_DEVICE_BLOCK = 2**25


class _BlockScorer:
    """Scores some users against the table. All matmuls have one shape, so equal items get equal scores."""

    def __init__(self, ranking: RankingInputs, width: int) -> None:
        self.ranking = ranking
        self.width = width
        self.hidden = ranking.hidden.to(get_accumulator_dtype(ranking.hidden.dtype)).contiguous()
        self.starts = range(0, len(ranking.table), self.width)
        self.minus_inf = self.hidden.new_tensor(-torch.inf)
        _, _, _, exclude, boosted, boosts, _ = ranking
        self.block_boosts = self.block_exclusions = None
        if len(self.starts) > 1 and boosted is not None and boosts is not None:
            self.block_boosts = self._split_by_block(boosted, boosts)
        if len(self.starts) > 1 and exclude is not None:
            self.block_exclusions = self._split_by_block(exclude, self.minus_inf.expand_as(exclude))

    def _split_by_block(self, items: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The indices in each flattened block of scores that `items`, [users, m], name, and their `values`."""
        users = torch.arange(len(items), device=items.device).unsqueeze(1)
        indices = (items % self.width).add_(users, alpha=self.width).view(-1)
        # Padding entries fall into a block before the first.
        blocks, order = (items // self.width + 1).int().view(-1).sort(stable=True)
        sizes = blocks.bincount(minlength=len(self.starts) + 1).tolist()
        yield from zip(indices[order].split(sizes)[1:], values.reshape(-1)[order].split(sizes)[1:], strict=True)

    def multiply(self, items: slice | Tensor) -> Tensor:
        """[users, width]: the dot products with `items`, and -inf after them."""
        vectors = self.ranking.table[items].to(self.hidden.dtype).contiguous()
        count = len(vectors)
        scores = matmul_rows(
            self.hidden, vectors if count == self.width else F.pad(vectors, (0, 0, 0, self.width - count))
        )
        scores[:, count:] = -torch.inf
        return scores

    def add_bias_(self, scores: Tensor, items: slice | Tensor) -> Tensor:
        if self.ranking.bias is not None:
            bias = self.ranking.bias[items]
            scores[:, : len(bias)] += bias
        return scores

    def finish_block_(self, scores: Tensor, items: slice) -> Tensor:
        """Apply the bias, the boosts and the exclusions to a block's dot products. Blocks must come in order."""
        _, _, _, exclude, boosted, boosts, _ = self.ranking
        self.add_bias_(scores, items)
        if self.block_boosts is not None:
            add_by_index_(scores.view(1, -1), *(x.unsqueeze(0) for x in next(self.block_boosts)))
        elif boosted is not None and boosts is not None:
            add_by_index_(scores, boosted.clamp(min=0), boosts)
        if self.block_exclusions is not None:
            scores.view(-1).index_copy_(0, *next(self.block_exclusions))
        elif exclude is not None:
            # A padding entry repeats the row's highest excluded item or, if it has none, rewrites its first score.
            last = exclude.amax(1, keepdim=True)
            fill = torch.where(last < 0, scores[:, :1], self.minus_inf).expand_as(exclude)
            scores.scatter_(1, torch.where(exclude < 0, last.clamp(min=0), exclude), fill)
        return scores

    def iter_products(self) -> Iterator[tuple[slice, Tensor]]:
        for start in self.starts:
            items = slice(start, start + self.width)
            yield items, self.multiply(items)


def _split_users(ranking: RankingInputs, k: int = 0) -> Iterator[tuple[slice, _BlockScorer]]:
    users = len(ranking.hidden)
    items, dim = ranking.table.shape
    budget = _SCORES_PER_BLOCK.get(ranking.table.device.type, _SCORES_PER_DEVICE_BLOCK)
    requested = min(max(budget // users, _ITEMS_PER_RESULT * k), _MAX_FLOATS_OF_ITEMS // dim)
    blocks = cdiv(items, max(_ITEMS_PER_BLOCK, requested))
    width = cdiv(items, blocks * GROUP_SIZE) * GROUP_SIZE
    size = min(width, max(1, budget // width))
    for start in range(0, users, size):
        chunk = slice(start, start + size)
        yield chunk, _BlockScorer(ranking.slice_users(chunk), width)


def find_best_items(ranking: RankingInputs, k: int) -> tuple[Tensor, Tensor]:
    """Scores and rows of each user's k best items, in the order of their rows."""
    return find_best_items_of_variants([ranking], k)[0]


def find_best_items_of_variants(rankings: Sequence[RankingInputs], k: int) -> list[tuple[Tensor, Tensor]]:
    """`find_best_items` of rankings that share `hidden` and `table`, and so their matmuls."""
    if not can_screen(rankings, k):
        return _scan_blocks(rankings, k)
    results = []
    for ranking, (scores, rows, is_exact) in zip(rankings, screen_items(rankings, k), strict=True):
        if len(users := (~is_exact).nonzero()[:, 0]):
            scores[users], rows[users] = _scan_blocks([ranking.slice_users(users)], k)[0]
        results.append((scores, rows))
    return results


def _scan_blocks(rankings: Sequence[RankingInputs], k: int) -> list[tuple[Tensor, Tensor]]:
    chunks = []
    for scorers in zip(*(map(itemgetter(1), _split_users(x, k)) for x in rankings), strict=True):
        hidden = scorers[0].hidden
        best = hidden.new_full((len(hidden), k), -torch.inf)
        lists = [(best, torch.zeros_like(best, dtype=torch.int64))] * len(scorers)
        for items, products in scorers[0].iter_products():
            for index, scorer in enumerate(scorers):
                scores = scorer.finish_block_(products if scorer is scorers[-1] else products.clone(), items)
                lists[index] = _merge_block(*lists[index], scores, items.start)
        chunks.append(lists)
    results = []
    for variant_chunks in zip(*chunks, strict=True):
        best, best_rows = map(torch.cat, zip(*variant_chunks, strict=True))
        best_rows, order = best_rows.sort()
        results.append((best.gather(1, order), best_rows))
    return results


def _merge_block(best: Tensor, best_rows: Tensor, scores: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """The k best scores and rows so far, in any order, after the block of `scores` whose first row is `start`."""
    k = best.shape[1]
    # One more than k shows whether a tie crosses the k-th rank.
    candidates = _find_candidates(scores, k + 1, best.amin(1, keepdim=True))
    if candidates is None:
        return best, best_rows
    values, rows = candidates
    if start > 0 or rows.shape[1] < k:
        values = torch.cat([best, values], 1)
        rows = torch.cat([best_rows, rows + start], 1)
    top, chosen = values.topk(k, sorted=False)
    top_rows = rows.gather(1, chosen)
    kth_score = top.amin(1, keepdim=True)
    # Floats are compared and summed far faster than bools.
    has_tie = values.clone().ge_(kth_score).sum(1, keepdim=True) > k
    tied = (has_tie & (kth_score > -torch.inf)).nonzero()[:, 0]
    if len(tied):
        top[tied], top_rows[tied] = _break_ties(best[tied], best_rows[tied], scores[tied], start)
    return top, top_rows


def _build_maxima_levels(scores: Tensor, count: int) -> list[Tensor]:
    """The scores, then the maxima of groups of evenly spaced ones, then the maxima of groups of those, and so on."""
    levels = [scores]
    while levels[-1].numel() >= _MIN_SCREENED and (width := levels[-1].shape[1]) >= 8 * count and width % 2 == 0:
        size = math.gcd(width, 8 if width >= 1024 * count else 4)
        levels.append(levels[-1].view(len(scores), size, -1).amax(1))
    return levels


def _find_candidates(scores: Tensor, count: int, threshold: Tensor) -> tuple[Tensor, Tensor] | None:
    """Scores and columns that hold each row's `count` highest values above `threshold`. NaN becomes -inf.

    Selecting is slow, and taking maxima is not. A level's highest values lie in the groups with the highest maxima.
    """
    levels = _build_maxima_levels(scores, count)
    if levels[-1].amax().isnan():
        levels = _build_maxima_levels(scores.nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf), count)
    values = levels[-1]
    columns = torch.arange(values.shape[1], device=scores.device).expand_as(values)
    for maxima, lower_level in pairwise(reversed(levels)):
        # After a few blocks, few scores exceed the threshold.
        needed = min(count, int(values.clone().gt_(threshold).sum(1).max()))
        if needed == 0:
            return None
        groups = columns.gather(1, values.topk(needed, sorted=False).indices)
        group_offsets = torch.arange(0, lower_level.shape[1], maxima.shape[1], device=scores.device)
        columns = (groups.unsqueeze(1) + group_offsets.unsqueeze(1)).flatten(1)
        values = lower_level.gather(1, columns)
    return values, columns


def _break_ties(best: Tensor, best_rows: Tensor, scores: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """The k best of the previous blocks and of all `scores` of this one, with ties to the lower row."""
    k = best.shape[1]
    best_rows, order = best_rows.sort()
    scores = torch.cat([best.gather(1, order), scores], 1)
    columns = select_best_columns(scores, k)
    earlier = best_rows.gather(1, columns.clamp(max=k - 1))
    return scores.gather(1, columns), torch.where(columns < k, earlier, columns + (start - k))


def count_ranks(ranking: RankingInputs, targets: Tensor) -> Tensor:
    return torch.cat([_count_ranks(blocks, targets[users]) for users, blocks in _split_users(ranking)])


def _count_ranks(blocks: _BlockScorer, targets: Tensor) -> Tensor:
    target_scores = None
    if len(blocks.starts) > 1:
        target_scores = blocks.add_bias_(blocks.multiply(targets), targets).diagonal().clone().unsqueeze(1)
    lower_counts = torch.zeros_like(targets)
    missed = torch.zeros_like(targets, dtype=torch.bool)
    for items, products in blocks.iter_products():
        start = items.start
        scores = blocks.finish_block_(products, items)
        users = ((targets >= start) & (targets < start + blocks.width)).nonzero().squeeze(1)
        indices = users, targets[users] - start
        if target_scores is None:
            target_scores = scores[indices].unsqueeze(1)
        missed[users] = ~(scores[indices] > -torch.inf)
        scores[indices] = torch.inf
        lower_counts += scores.lt_(target_scores).sum(1).long()
    return (len(blocks.starts) * blocks.width - lower_counts).masked_fill_(missed, MISS)

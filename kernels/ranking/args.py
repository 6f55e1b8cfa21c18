"""The inputs of the ranking ops, shared by both backends, and a selection that never waits for a GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

MISS = 2**31 - 1
"""The rank that `target_ranks` gives a target that can never be recommended. It exceeds any k."""
# Items are screened in groups of this many consecutive rows. The k best are in the k groups with the highest maxima.
GROUP_SIZE = 64


class RankingInputs(NamedTuple):
    hidden: Tensor  # [users, dim]
    table: Tensor  # [items, dim]
    bias: Tensor | None  # [items], -inf where not allowed
    exclude: Tensor | None  # [users, m], padded with -1
    boosted: Tensor | None  # [users, n], padded with -1
    boosts: Tensor | None  # [users, n]: what is added to those items' scores, 0 where there is none
    triton: bool

    def slice_users(self, users: slice | Tensor) -> "RankingInputs":
        exclude, boosted, boosts = (None if x is None else x[users] for x in (self.exclude, self.boosted, self.boosts))
        return RankingInputs(self.hidden[users], self.table, self.bias, exclude, boosted, boosts, self.triton)


class RankingOperands(NamedTuple):
    """A `RankingInputs` as the kernels read it."""

    hidden: Any  # a `launch.Matrix`, which only the Triton backend imports
    table: Any
    bias: Tensor | None
    bits: Tensor | None  # [words, users]: bit item % 32 of word item // 32 is set where the item is excluded
    end: None = None  # the tuple sentinel of `launch.py`


def select_best_columns(scores: Tensor, k: int) -> Tensor:
    """The ascending columns of each row's k highest scores, none of which is NaN. Ties go to the lower column."""
    if k == 1:
        return scores.argmax(1, keepdim=True)
    width = scores.shape[1]
    columns = torch.arange(width, dtype=torch.int32, device=scores.device)
    if k >= width:
        return columns.long().expand_as(scores)
    best, chosen = scores.topk(k + 1)
    last = best[:, k - 1 : k]
    # Only a CPU checks whether a tie crosses the k-th rank, since a GPU's host would have to wait.
    if not scores.is_cpu or (last == best[:, k:]).any():
        priority = torch.where(scores == last, width - columns, 0).masked_fill_(scores > last, width + 1)
        chosen = priority.topk(k, sorted=False).indices
    return chosen[:, :k].sort().values

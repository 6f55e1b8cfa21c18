"""Public ranking ops. They have no gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype
from ..common.backend import runs_on_triton
from ..common.registry import Op, select_backend
from ..common.validation import FLOATS, INTEGERS, MAX_ROWS, check_range, check_scoring, check_tensor, validate_item_rows
from . import torch_impl
from .args import RankingInputs

Boost = tuple[Tensor, Tensor]


def top_k_items(
    hidden: Tensor,
    table: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
    allow: Tensor | None = None,
    boost: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each user's k highest scores of hidden @ table.T + bias, without storing the scores of all items.

    Ties go to the lower item row. An item that scores NaN or -inf is never returned.

    Args:
        hidden: [users, dim].
        table: [items, dim].
        k: the number of items per user.
        bias: [items]. Default: None.
        exclude: [users, m] item rows to leave out, padded with -1. Default: None.
        allow: [items] bool, true at the items that may be returned. Default: all.
        boost: (item rows padded with -1, amounts to add to their scores), both [users, n]. The amounts of a repeated
            item are summed. Default: None.

    Returns:
        (scores, item rows), both [users, k], best first, and padded with (-inf, -1). Scores are float32, or float64 for
        float64 input, and have no gradient.

    Raises:
        TypeError, ValueError: an argument has the wrong type, shape, dtype or device, or an item row is out of range.
            For the last, a GPU stops with a device-side assertion instead.
    """
    scores, items = _top_k_op(_build_top_k_args(hidden, table, k, bias, exclude, allow, boost))
    return scores, items


def find_top_k_variants(
    hidden: Tensor, table: Tensor, k: int, variants: Sequence[tuple[Tensor | None, Tensor | None, Boost | None]]
) -> list[tuple[Tensor, Tensor]]:
    """`top_k_items` under each (bias, exclude, boost). The PyTorch backend computes hidden @ table.T once for all."""
    calls = [_build_top_k_args(hidden, table, k, bias, exclude, None, boost) for bias, exclude, boost in variants]
    if calls[0].triton or len(hidden) == 0 or torch.is_autocast_enabled(hidden.device.type):
        return list(map(_top_k_op, calls))
    results = torch_impl.find_best_items_of_variants([args.validate_inputs() for args in calls], min(k, len(table)))
    return [_sort_lists(scores, items, k) for scores, items in results]


def _build_top_k_args(
    hidden: Tensor,
    table: Tensor,
    k: int,
    bias: Tensor | None,
    exclude: Tensor | None,
    allow: Tensor | None,
    boost: Boost | None,
) -> "_RankingArgs":
    dtype = _check_inputs(hidden, table, bias, exclude)
    if isinstance(k, bool | float):
        raise TypeError(f"k must be an integer, not {k!r}")
    check_range("k", k, 1, MAX_ROWS)
    bias = None if bias is None else bias.detach()
    if allow is not None:
        check_tensor("allow", allow, (torch.bool,), hidden.device, (table.shape[0],))
        bias = torch.where(allow, 0.0 if bias is None else bias, -torch.inf)
    boosted, boosts = (None, None) if boost is None else _validate_boost(boost, hidden)
    triton = runs_on_triton(hidden.device, dtype)
    return _RankingArgs(hidden.detach(), table.detach(), bias, exclude, boosted, boosts, None, k, dtype, triton)


def target_ranks(
    hidden: Tensor, table: Tensor, targets: Tensor, *, bias: Tensor | None = None, exclude: Tensor | None = None
) -> Tensor:
    """The rank of each user's target among hidden @ table.T + bias. Ties and NaN scores count against the target.

    Args:
        hidden: [users, dim].
        table: [items, dim].
        targets: [users] item rows.
        bias: [items]. Default: None.
        exclude: [users, m] item rows to leave out, padded with -1. Default: None.

    Returns:
        [users] int64, counting from 1. A target that is excluded, or scores NaN or -inf, gets `MISS` (2^31 - 1).

    Raises:
        TypeError, ValueError: as in `top_k_items`.
    """
    dtype = _check_inputs(hidden, table, bias, exclude)
    check_tensor("targets", targets, INTEGERS, hidden.device, (hidden.shape[0],))
    bias = None if bias is None else bias.detach()
    triton = runs_on_triton(hidden.device, dtype)
    return _ranks_op(
        _RankingArgs(hidden.detach(), table.detach(), bias, exclude, None, None, targets, 0, dtype, triton)
    )[0]


def _check_inputs(hidden: Tensor, table: Tensor, bias: Tensor | None, exclude: Tensor | None) -> torch.dtype:
    dtype = check_scoring(hidden, table, bias)
    if hidden.dim() != 2:
        raise ValueError(f"hidden must have shape [users, dim], not {list(hidden.shape)}")
    if exclude is not None:
        _check_user_items("exclude", exclude, hidden)
    return dtype


def _check_user_items(name: str, items: Tensor, hidden: Tensor) -> None:
    check_tensor(name, items, INTEGERS, hidden.device)
    if items.dim() != 2 or items.shape[0] != hidden.shape[0]:
        raise ValueError(f"{name} must have shape [{hidden.shape[0]}, m], not {list(items.shape)}")


def _validate_boost(boost: Boost, hidden: Tensor) -> Boost:
    if not isinstance(boost, tuple | list) or len(boost) != 2:
        raise TypeError(f"boost must be a pair of item rows and amounts, not {type(boost).__name__}")
    _check_user_items("boost's items", boost[0], hidden)
    check_tensor("boost's amounts", boost[1], FLOATS, hidden.device, boost[0].shape)
    return boost[0], boost[1].detach()


class _RankingArgs(NamedTuple):
    hidden: Tensor
    table: Tensor
    bias: Tensor | None
    exclude: Tensor | None
    boosted: Tensor | None
    boosts: Tensor | None
    targets: Tensor | None  # for ranks
    k: int  # for top-k
    dtype: torch.dtype
    triton: bool

    def validate_inputs(self) -> RankingInputs:
        dtype = self.dtype
        boosts = None
        exclude = self._validate_items("exclude", self.exclude)
        boosted = self._validate_items("boost's items", self.boosted)
        if boosted is not None and self.boosts is not None:
            boosts = self.boosts.to(get_accumulator_dtype(dtype)).masked_fill(boosted < 0, 0)
        bias = None if self.bias is None else self.bias.to(get_accumulator_dtype(dtype)).contiguous()
        return RankingInputs(self.hidden.to(dtype), self.table.to(dtype), bias, exclude, boosted, boosts, self.triton)

    def _validate_items(self, name: str, items: Tensor | None) -> Tensor | None:
        if items is None or items.numel() == 0:
            return None
        is_padding = items == -1
        return validate_item_rows(name, items, self.table.shape[0], is_padding).masked_fill_(is_padding, -1)


class _TopKOutputs(NamedTuple):
    scores: Tensor
    items: Tensor


class _RankOutputs(NamedTuple):
    ranks: Tensor


_find_best_items = select_backend(torch_impl.find_best_items, "forward.find_best_items")
_count_ranks = select_backend(torch_impl.count_ranks, "forward.count_ranks")


def _allocate_top_k_outputs(args: _RankingArgs) -> _TopKOutputs:
    hidden = args.hidden
    shape = (args.hidden.shape[0], args.k)
    return _TopKOutputs(
        hidden.new_empty(shape, dtype=get_accumulator_dtype(args.dtype)), hidden.new_empty(shape, dtype=torch.int64)
    )


def _run_top_k(args: _RankingArgs) -> _TopKOutputs:
    if args.hidden.shape[0] == 0:
        return _allocate_top_k_outputs(args)
    return _sort_lists(*_find_best_items(args.validate_inputs(), min(args.k, args.table.shape[0])), args.k)


def _sort_lists(scores: Tensor, items: Tensor, k: int) -> _TopKOutputs:
    """Order a backend's result by score, and cut or pad it to `k` columns."""
    if k > 1:
        scores, order = scores.sort(descending=True, stable=True)
        scores = scores[:, :k].contiguous()
        items = items.gather(1, order[:, :k])
    items.masked_fill_(scores.isneginf(), -1)
    missing = k - scores.shape[1]
    if missing:
        return _TopKOutputs(F.pad(scores, (0, missing), value=-torch.inf), F.pad(items, (0, missing), value=-1))
    return _TopKOutputs(scores, items)


def _allocate_rank_outputs(args: _RankingArgs) -> _RankOutputs:
    return _RankOutputs(args.hidden.new_empty(args.hidden.shape[0], dtype=torch.int64))


def _run_ranks(args: _RankingArgs) -> _RankOutputs:
    assert args.targets is not None
    if args.hidden.shape[0] == 0:
        return _allocate_rank_outputs(args)
    return _RankOutputs(
        _count_ranks(args.validate_inputs(), validate_item_rows("targets", args.targets, args.table.shape[0]))
    )


_top_k_op = Op("top_k", _RankingArgs, _TopKOutputs, _run_top_k, _allocate_top_k_outputs)
_ranks_op = Op("ranks", _RankingArgs, _RankOutputs, _run_ranks, _allocate_rank_outputs)

"""The arguments and outputs of the loss op, shared by both backends.

Every loss compares a row's target with its negatives: all other items, shared samples, or per-row samples.

    softmax: softplus(logsumexp(s_negatives) - s_target)
    binary:  positive_weight * softplus(-s_target) + sum(softplus(s_negatives))

The target stays out of the sum, so a small loss and its gradient never come from a cancellation. A row is active
unless its target is `ignore_index`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.arithmetic import get_accumulator_dtype
from ..common.tiles import get_padded_width
from ..common.validation import validate_item_rows

# A multiple of every step over rows.
ROW_ALIGNMENT = 128


class LossArgs(NamedTuple):
    hidden: Tensor  # [rows, dim]
    table: Tensor  # [items, dim]
    bias: Tensor | None  # [items], in full precision
    targets: Tensor  # [rows], not yet checked
    negatives: Tensor | None  # not yet checked. None: the whole table. [k]: shared. [rows, k]: per row.
    exclude_bits: Tensor | None  # [rows, words]: the items of the whole table that a row's softmax leaves out
    table_copy: Tensor | None  # the table in `dtype`, if the caller has one
    score_scale: Tensor | None  # []: multiplies hidden @ table.T before the bias. It gets no gradient
    softmax: bool
    positive_weight: float
    dtype: torch.dtype  # of the matmuls
    ignore_index: int
    reduction: str
    needs_hidden: bool
    needs_table: bool
    needs_bias: bool
    triton: bool

    @property
    def per_row(self) -> bool:
        return self.negatives is not None and self.negatives.dim() == 2

    def allocate_floats(self, *shape: int) -> Tensor:
        return self.hidden.new_empty(*shape, dtype=get_accumulator_dtype(self.dtype))


def validate_ids(args: LossArgs) -> tuple[Tensor, Tensor | None]:
    """The targets and the negatives as int64, with -1 at `ignore_index` and at an ignored row's negatives."""

    def validate_tensor(name: str, ids: Tensor, is_ignored: Tensor) -> Tensor:
        return validate_item_rows(name, ids, args.table.shape[0], is_ignored).masked_fill_(is_ignored, -1)

    ignored_rows = args.targets == args.ignore_index
    targets = validate_tensor("targets", args.targets, ignored_rows)
    if args.negatives is None:
        return targets, None
    is_ignored = args.negatives == args.ignore_index
    if args.per_row:
        is_ignored |= ignored_rows.unsqueeze(1)
    return targets, validate_tensor("negatives", args.negatives, is_ignored)


class LossOutputs(NamedTuple):
    """The loss, and the state of its backward pass. Floats are 0 at ignored rows. A field not needed is None."""

    loss: Tensor
    divisor: Tensor  # of every row's loss. For a mean, the number of rows not ignored, and at least 1. Else 1
    checked_targets: Tensor  # [rows], -1 where ignored
    hidden_grad: Tensor | None  # [rows, dim]: d loss[row] / d hidden[row], without the factor `score_scale`
    # Validated. Shared negatives: [k], those that count in their order, and then -1. Per row: [rows, 1 + k], the target
    # first. There a negative that is left out has some valid id, and its d_scores is 0.
    ids: Tensor | None
    d_scores: Tensor | None  # d loss[row] / d score: [rows, 1 + k] as `ids`, or the target's alone: [rows, 1]
    # Triton only, [rows + 1]: the row indices, active rows first, and then the number of active rows.
    active_rows: Tensor | None
    # The rows in that order, and then rows that add nothing, so that no load of theirs needs a mask.
    compact_hidden: Tensor | None  # [padded rows, padded dim]
    compact_stats: Tensor | None  # [5, padded rows]: see `rows.py`
    # PyTorch only: the gradients of the shared negatives, for a weight of 1 on every row.
    forward_vector_grads: Tensor | None
    forward_bias_grads: Tensor | None


def allocate_outputs(args: LossArgs) -> LossOutputs:
    hidden = args.hidden
    negatives = args.negatives
    accumulator_dtype = get_accumulator_dtype(args.dtype)
    rows, dim = hidden.shape
    count = args.table.shape[0] if negatives is None else negatives.shape[-1]
    ids = d_scores = active_rows = compact_hidden = compact_stats = vector_grads = bias_grads = None
    if args.per_row:
        if args.needs_table:
            ids = hidden.new_empty(rows, 1 + count, dtype=torch.int32)
            d_scores = args.allocate_floats(rows, 1 + count)
    else:
        if negatives is not None:
            ids = hidden.new_empty(count, dtype=torch.int32)
            d_scores = args.allocate_floats(rows, 1) if args.needs_table else None
        if args.triton:
            active_rows = hidden.new_empty(rows + 1, dtype=torch.int32)
            if args.needs_table or args.needs_bias:
                padded = (rows + 2 * ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
                compact_hidden = hidden.new_empty(padded, get_padded_width(dim), dtype=args.dtype)
                compact_stats = hidden.new_empty(5, padded, dtype=accumulator_dtype)
        elif args.reduction != "none":
            # All rows will get one weight, so computing these in the forward pass saves one matmul in four.
            vector_grads = args.allocate_floats(count, dim) if args.needs_table else None
            bias_grads = args.allocate_floats(count) if args.needs_bias else None
    return LossOutputs(
        hidden.new_empty(rows if args.reduction == "none" else (), dtype=accumulator_dtype),
        hidden.new_empty((), dtype=accumulator_dtype),
        hidden.new_empty(rows, dtype=torch.int32),
        hidden.new_empty(rows, dim, dtype=accumulator_dtype) if args.needs_hidden else None,
        ids, d_scores, active_rows, compact_hidden, compact_stats, vector_grads, bias_grads,
    )  # fmt: skip


class NegativeGrads(NamedTuple):
    """The gradients of the shared negatives or the whole table, in full precision."""

    vectors: Tensor | None  # [negatives, dim]
    bias: Tensor | None  # [negatives]

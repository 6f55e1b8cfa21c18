"""A sampled loss over a copy of only the table rows that it uses: for sparse gradients, and to normalize fewer rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .args import LossArgs, validate_ids


def restrict_to_used_rows(args: LossArgs, sparse_grad: bool) -> LossArgs:
    """The same loss over a small table, which holds each used row once."""
    targets, negatives = validate_ids(args)
    assert negatives is not None
    ids = torch.cat([targets, negatives.flatten()])
    is_ignored = ids < 0
    if ids.shape[0] > 0:
        # An optimizer updates every row in a sparse gradient, so ignored ids are replaced with one that is used anyway.
        ids = torch.where(is_ignored, ids.amax().clamp(min=0), ids)
    distinct_ids, indices = _find_distinct_ids(ids, args.table.shape[0])
    indices = indices.masked_fill(is_ignored, -1)
    return args._replace(
        table=F.embedding(distinct_ids, args.table, sparse=sparse_grad),
        bias=None if args.bias is None else args.bias[distinct_ids],
        targets=indices[: targets.shape[0]],
        negatives=indices[targets.shape[0] :].view(negatives.shape),
        ignore_index=-1,
    )


def _find_distinct_ids(ids: Tensor, item_count: int) -> tuple[Tensor, Tensor]:
    """At least one id, ascending, and the index of each of `ids` among them.

    Reading their count would make a GPU's host wait. There the last id is repeated, up to the maximum possible count.
    """
    if ids.shape[0] == 0:
        return ids.new_zeros(1), ids
    if ids.is_cpu:
        return ids.unique(return_inverse=True)
    ascending, order = ids.sort()
    runs = ascending.diff(prepend=ascending[:1]).ne(0).cumsum(0)
    distinct = ascending[-1].repeat(min(ids.shape[0], item_count)).scatter_(0, runs, ascending)
    return distinct, torch.empty_like(runs).scatter_(0, order, runs)

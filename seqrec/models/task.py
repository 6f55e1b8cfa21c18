"""The input and output of a model's `losses`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..batching.batch import Batch


@dataclass(frozen=True)
class Task:
    """A batch with all random draws of a training step, except dropout.

    Attributes:
        batch: The packed histories.
        targets: [targets] item index for each scored token, `IGNORE` where there is none.
        negatives: [targets, negatives], or [1, negatives] if shared. None for the "ce" loss.
        log_q: [num_items] log-probability of sampling each item, or None for no correction.
    """

    batch: Batch
    targets: Tensor
    negatives: Tensor | None
    log_q: Tensor | None


class Term(NamedTuple):
    """One term of the loss, which is the sum of `weight * mean` over the terms.

    Attributes:
        mean: The scalar mean loss.
        rows: The scalar number of rows that `mean` averages over.
        weight: Default: 1.
    """

    mean: Tensor
    rows: Tensor
    weight: float = 1.0


def compute_total_loss(terms: Mapping[str, Term]) -> Tensor:
    return torch.stack([term.weight * term.mean for term in terms.values()]).sum()

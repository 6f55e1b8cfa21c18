"""The training events on the device, from which each step gathers its batch."""

import numpy as np
import torch
from torch import Tensor

from ..data.histories import Histories
from ..data.inputs import NO_EVENT_TYPE, NO_TIME
from .batch import Batch, copy_fields
from .seen import SeenItems

# Fields may be missing at inference, so training replaces each group by its unknown value in this fraction of windows.
_FIELD_DROPOUT_P = 0.1
_FIELD_GROUPS = (({"seconds", "next_seconds"}, NO_TIME), ({"next_seconds"}, NO_TIME), ({"kinds"}, NO_EVENT_TYPE))


class BatchSource:
    def __init__(
        self, train: Histories, device: torch.device, *, longest: int, with_next: bool, seen: SeenItems | None
    ) -> None:
        self.events = torch.from_numpy(train.events.astype(np.int64)).to(device)
        self.fields = copy_fields(device, train)
        self.longest = longest
        self.with_next = with_next
        self.seen = seen

    def gather_batch(self, windows: Tensor, tokens: int) -> Batch:
        """`windows` is [3, batch_size]: the start, length and user of each window."""
        starts, lengths, users = windows
        batch = Batch.gather(
            self.events, starts, lengths, tokens, with_next=self.with_next, fields=self.fields, longest=self.longest
        )
        seen_bits = None if self.seen is None else self.seen.compute_bits(batch, starts, users)
        return batch._replace(users=users, seen_bits=seen_bits, fields=_apply_field_dropout(batch))


def _apply_field_dropout(batch: Batch) -> dict[str, Tensor]:
    fields = dict(batch.fields)
    for names, unknown_value in _FIELD_GROUPS:
        if present := names & fields.keys():
            is_dropped = (torch.rand(batch.lengths.shape, device=batch.items.device) < _FIELD_DROPOUT_P)[batch.owners]
            fields |= {name: fields[name].masked_fill(is_dropped, unknown_value) for name in present}
    return fields

"""The arguments and outputs of the batching ops, shared by both backends."""

from typing import NamedTuple

import torch
from torch import Tensor

IGNORE = -100
# A ratio is an integer multiple of 2^-RATIO_BITS, so that both backends round it identically.
RATIO_BITS = 24


class WindowArgs(NamedTuple):
    events: Tensor  # [events] of item rows
    starts: Tensor  # [windows]
    lengths: Tensor  # [windows]
    tokens: int
    with_next: bool
    triton: bool

    def allocate_outputs(self) -> "WindowOutputs":
        items, owners, ages, indices = (self.events.new_empty(self.tokens, dtype=torch.int64) for _ in range(4))
        offsets = items.new_empty(self.starts.shape[0] + 1)
        real = items.new_empty(self.tokens, dtype=torch.bool)
        next_items = torch.empty_like(items) if self.with_next else None
        bounds = items.new_empty(2, self.tokens, dtype=torch.int32)
        return WindowOutputs(items, offsets, owners, ages, real, indices, next_items, bounds if self.triton else None)


class WindowOutputs(NamedTuple):
    """The concatenated windows, followed by padding. All but `offsets` and `bounds` are [tokens]."""

    items: Tensor  # 0 at padding
    offsets: Tensor  # [windows + 1]
    owners: Tensor  # each token's window, the last one at padding
    ages: Tensor  # how many events of its window follow a token, 0 at padding
    real: Tensor  # bool
    indices: Tensor  # among the events, 0 at padding
    next_items: Tensor | None  # IGNORE at padding
    bounds: Tensor | None  # as `compute_token_bounds` returns them. None on the PyTorch backend


class SeenArgs(NamedTuple):
    first_items: Tensor  # [events]: an event's item at its first occurrence for that user, else -1
    user_starts: Tensor  # [users]: each user's first event
    users: Tensor  # [windows]
    starts: Tensor  # [windows]
    offsets: Tensor  # [windows + 1]
    tokens: int
    words: int
    lookback: int
    triton: bool

    def allocate_outputs(self) -> "SeenOutputs":
        return SeenOutputs(self.first_items.new_empty(self.words, self.tokens, dtype=torch.int32))


class SeenOutputs(NamedTuple):
    bits: Tensor  # [words, tokens]: the loss reads one word of neighbouring tokens at a time


class TokenSelection(NamedTuple):
    """The selected tokens, as a mask and as a list whose length depends only on shapes, so the host need not wait.

    Window i owns the list entries from floor(ratio * offsets[i]) + i, which are always enough.
    """

    mask: Tensor  # [tokens] bool
    list_indices: Tensor  # [tokens]: each token's index in the list, 0 where not selected
    rows: Tensor  # [capacity]: each entry's token, 0 at padding
    used: Tensor  # [capacity] bool: false at padding


class SelectionArgs(NamedTuple):
    keys: Tensor  # [tokens] int32
    offsets: Tensor  # [windows + 1]
    owners: Tensor  # [tokens]
    ratio: int
    triton: bool

    def allocate_outputs(self) -> TokenSelection:
        tokens = self.keys.shape[0]
        keys = self.keys
        capacity = tokens * self.ratio // 2**RATIO_BITS + self.offsets.shape[0]
        return TokenSelection(
            keys.new_empty(tokens, dtype=torch.bool),
            keys.new_empty(tokens, dtype=torch.int64),
            keys.new_zeros(capacity, dtype=torch.int64),
            keys.new_zeros(capacity, dtype=torch.bool),
        )

"""Packed batches, built on the device."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.histories import Histories
from ..errors import SeqrecError
from ..kernels.batching.args import IGNORE, TokenSelection
from ..kernels.batching.ops import choose_tokens, gather_windows

__all__ = ["IGNORE", "Batch", "TableRows", "TokenSelection", "copy_fields"]


class TableRows(NamedTuple):
    """A copy of the item table rows that one step uses. It replaces the table under row-wise updates."""

    ids: Tensor  # sorted. Only the first occurrence of an id is used
    table: Tensor
    inputs: Tensor  # the batch's `items` when the rows were selected


def copy_fields(device: torch.device, histories: Histories) -> dict[str, Tensor]:
    # A copy, since Arrow's arrays are read-only.
    return {name: torch.tensor(values, device=device) for name, values in histories.fields.items()}


class Batch(NamedTuple):
    """Packed histories, oldest event first. Tokens from `offsets[-1]` on are padding and belong to no history.

    Attributes:
        items: [tokens] item indices, 0 at padding.
        offsets: [histories + 1] token index at which each history starts.
        lengths: [histories]. A history may be empty.
        owners: [tokens] index of each token's history, the last history at padding.
        ages: [tokens] number of later events in the token's history, 0 at padding.
        real: [tokens] bool, False at padding.
        longest: An upper bound on `lengths`, known on the host.
        fields: The event fields that the model requests and the log has, [tokens] each.
        next_items: [tokens] targets of a causal model, `IGNORE` at padding.
        users: [histories] user indices.
        seen_bits: [tokens, words] bitset of the user's items up to each token.
    """

    items: Tensor
    offsets: Tensor
    lengths: Tensor
    owners: Tensor
    ages: Tensor
    real: Tensor
    longest: int
    fields: Mapping[str, Tensor]
    next_items: Tensor | None = None
    users: Tensor | None = None
    seen_bits: Tensor | None = None
    table_rows: TableRows | None = None  # under row-wise updates
    cached_bounds: tuple[Tensor, Tensor | None] | None = None  # (`offsets`, their `token_bounds`)

    @classmethod
    def gather(
        cls,
        events: Tensor,
        starts: Tensor,
        lengths: Tensor,
        tokens: int,
        *,
        with_next: bool = False,
        fields: Mapping[str, Tensor] | None = None,
        longest: int | None = None,
    ) -> "Batch":
        """Build a batch on the device. History i is `events[starts[i] : starts[i] + lengths[i]]`.

        Args:
            events: [events] item indices.
            starts: [histories] index of each history's first event.
            lengths: [histories] event counts.
            tokens: The token count, at least the sum of `lengths`. The remainder is padding.
            with_next: Set `next_items` to the event after each token. Default: False.
            fields: Event fields by name, [events] each. Default: none.
            longest: An upper bound on `lengths`, which only `pad` uses. Default: `tokens`.
        """
        items, offsets, owners, ages, real, event_indices, next_items, bounds = gather_windows(
            events, starts, lengths, tokens, with_next=with_next
        )
        token_fields = {name: torch.where(real, values[event_indices], 0) for name, values in (fields or {}).items()}
        longest = max(1, tokens if longest is None else longest)
        return cls(
            items,
            offsets,
            lengths,
            owners,
            ages,
            real,
            longest,
            token_fields,
            next_items,
            cached_bounds=(offsets, bounds),
        )

    @property
    def token_bounds(self) -> Tensor | None:
        """[2, tokens], for `flash_packed_attn`. None on the PyTorch backend, or if `offsets` has been replaced."""
        return self.cached_bounds[1] if self.cached_bounds and self.cached_bounds[0] is self.offsets else None

    @property
    def last_tokens(self) -> Tensor:
        """[histories] index of each history's last token. Undefined for an empty history."""
        return (self.offsets[1:] - 1).clamp(min=0)

    @property
    def places(self) -> Tensor:
        """[tokens] position of each token in its history, 0 at padding."""
        return (self.lengths[self.owners] - 1 - self.ages) * self.real

    @property
    def first_tokens(self) -> Tensor:
        """[tokens] bool, True at the first token of a history. Undefined at padding."""
        # The preceding token has age 0. So has the last token, which `roll` moves to index 0.
        return self.ages.roll(1) == 0

    def field(self, name: str) -> Tensor:
        """Return the event field `name`, [tokens]. Use `fields.get` for an optional field.

        Raises:
            SeqrecError: If the batch does not have the field.
        """
        if name not in self.fields:
            raise SeqrecError(
                f"The batch has no field {name!r}: either the log has no {name}, or event_fields does not list it."
            )
        return self.fields[name]

    def pad(self, x: Tensor) -> Tensor:
        """Convert x, [tokens, ...], to [histories, longest, ...], with zeros after the end of each history."""
        positions = torch.arange(self.longest, device=x.device)
        in_bounds = positions < self.lengths.unsqueeze(1)
        padded = x.index_select(0, ((self.offsets[:-1].unsqueeze(1) + positions) * in_bounds).flatten())
        return padded.masked_fill(~in_bounds.view(-1, *[1] * (x.dim() - 1)), 0).unflatten(0, in_bounds.shape)

    def unpad(self, padded: Tensor, rows: Tensor | None = None) -> Tensor:
        """Invert `pad`. The result is undefined at padding tokens.

        Args:
            padded: [histories, longest, ...].
            rows: [rows] indices of the tokens to return. Default: all tokens.

        Returns:
            [tokens, ...], or [rows, ...].
        """
        indices = self.places.add(self.owners, alpha=self.longest)
        return padded.flatten(0, 1).index_select(0, indices if rows is None else indices[rows])

    def make_token_layout(self, starts: Tensor, lengths: Tensor, tokens: int, longest: int) -> "Batch":
        """Return a batch whose `items` are token indices of this batch, for `fill_layout`."""
        return Batch.gather(torch.arange(tokens, device=starts.device), starts, lengths, tokens, longest=longest)

    def fill_layout(self, layout: "Batch") -> "Batch":
        """Return `layout` with each token index replaced by that token's item and fields."""
        fields = {name: values[layout.items] for name, values in self.fields.items()}
        return layout._replace(items=self.items[layout.items], fields=fields)

    def concatenate(self, other: "Batch") -> "Batch":
        """Return the histories of both batches. This batch's non-padding tokens keep their indices."""
        token_count = len(self.items)
        lengths = torch.cat([self.lengths, other.lengths])
        return Batch.gather(
            torch.cat([self.items, other.items]),
            torch.cat([self.offsets[:-1], other.offsets[:-1] + token_count]),
            lengths,
            token_count + len(other.items),
            fields={name: torch.cat([values, other.fields[name]]) for name, values in self.fields.items()},
            longest=max(self.longest, other.longest),
        )

    def get_input_rows(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return the table that this step reads instead of `table`, and each token's row index in it."""
        if self.table_rows is None:
            return table, self.items
        ids, table, inputs = self.table_rows
        rows = torch.searchsorted(ids, self.items)
        if self.items is not inputs:
            is_present = ids[rows.clamp(max=ids.shape[0] - 1)] == self.items
            torch._assert_async(
                is_present.all(), "A model that embeds items from outside its batch needs row_updates = False"
            )
        return table, rows

    def get_loss_rows(
        self, table: Tensor, targets: Tensor, negatives: Tensor, log_q: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:
        """Like `get_input_rows`, for a sampled loss: (table, its items or None for all, targets, negatives, log_q)."""
        if self.table_rows is None:
            return table, None, targets, negatives, log_q
        ids, table, _ = self.table_rows
        targets = torch.where(targets == IGNORE, IGNORE, torch.searchsorted(ids, targets))
        return table, ids, targets, torch.searchsorted(ids, negatives), None if log_q is None else log_q[ids]

    def choose_tokens(self, ratio: float, eligible: Tensor | None = None) -> TokenSelection:
        """Choose a random `ratio` of each history, rounded and at least 1, limited to the `eligible` tokens."""
        keys = torch.randint_like(self.items, 2**31 - 1, dtype=torch.int32)
        return choose_tokens(
            keys if eligible is None else torch.where(eligible, keys, -1), self.offsets, self.owners, ratio
        )

"""Histories as spans of one array of events. Imports no Arrow, so that models and batches need none."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .interactions import Interactions

IndexArray = NDArray[np.int64]
Fields = Mapping[str, NDArray[Any]]  # field name -> one value per event


class Histories(NamedTuple):
    """Views into one array of events: history i is `events[starts[i] : starts[i] + lengths[i]]`."""

    events: IndexArray
    starts: IndexArray
    lengths: IndexArray
    fields: Fields = MappingProxyType({})  # aligned with `events`

    @classmethod
    def from_log(cls, log: "Interactions") -> "Histories":
        return cls(log.items, log.offsets[:-1], log.lengths, log.fields)

    def take(self, rows: NDArray[Any]) -> "Histories":
        return self._replace(starts=self.starts[rows], lengths=self.lengths[rows])

    def truncate(self, count: int) -> "Histories":
        lengths = np.minimum(self.lengths, count)
        return self._replace(starts=self.starts + self.lengths - lengths, lengths=lengths)

    def skip_events(self, counts: IndexArray) -> "Histories":
        """Drop each history's first `counts` events."""
        return self._replace(starts=self.starts + counts, lengths=self.lengths - counts)

    def get_event_indices(self) -> IndexArray:
        """Return the indices into `events` of all histories, concatenated."""
        offsets = compute_offsets(self.lengths)
        return np.arange(offsets[-1]) + np.repeat(self.starts - offsets[:-1], self.lengths)

    def pack(self) -> tuple[IndexArray, IndexArray]:
        """Return the concatenated histories and their offsets."""
        return self.events[self.get_event_indices()], compute_offsets(self.lengths)

    def select_fields(self, names: Collection[str]) -> "Histories":
        """Keep only the fields `names`, so that later steps do not copy the others."""
        return self._replace(fields={name: values for name, values in self.fields.items() if name in names})

    def compact(self) -> "Histories":
        """Return a copy whose `events` holds only the referenced events."""
        return self._select_events(self.get_event_indices(), compute_offsets(self.lengths)[:-1], self.lengths)

    def filter_events(self, keep: NDArray[np.bool_]) -> "Histories":
        """Keep the events where `keep`, which is aligned with `events`, is true."""
        retained_before = compute_offsets(keep)
        starts = retained_before[self.starts]
        return self._select_events(keep, starts, retained_before[self.starts + self.lengths] - starts)

    def concatenate(self, other: "Histories") -> "Histories":
        """Append history i of `other` to history i. Fields are dropped."""
        lengths = self.lengths + other.lengths
        joined = Histories(np.empty(lengths.sum(), np.int64), compute_offsets(lengths)[:-1], lengths)
        for part, starts in ((self, joined.starts), (other, joined.starts + self.lengths)):
            joined.events[part._replace(starts=starts).get_event_indices()] = part.pack()[0]
        return joined

    def _select_events(self, events: NDArray[Any], starts: IndexArray, lengths: IndexArray) -> "Histories":
        return Histories(self.events[events], starts, lengths, {name: x[events] for name, x in self.fields.items()})

    def count_items(self, items: int) -> IndexArray:
        return np.bincount(self.pack()[0], minlength=items)

    def compute_item_keys(self, items: int) -> IndexArray:
        """Return the distinct values of `history_index * items + item`, in ascending order."""
        events, offsets = self.pack()
        keys = np.sort(compute_owner_indices(offsets) * items + events)
        return keys[np.diff(keys, prepend=-1) > 0]


def compute_offsets(lengths: NDArray[Any] | list[int]) -> IndexArray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def compute_owner_indices(offsets: IndexArray) -> IndexArray:
    """Return the index of the history that each event belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def compute_ordinals(keys: NDArray[Any]) -> IndexArray:
    """Return each key's position within its run of equal keys."""
    indices = np.arange(len(keys))
    return indices - np.maximum.accumulate(indices * (np.diff(keys, prepend=keys[:1]) != 0))


def is_in_sorted(values: NDArray[Any], sorted_values: NDArray[Any]) -> NDArray[np.bool_]:
    if len(sorted_values) == 0:
        return np.zeros(len(values), bool)
    return np.asarray(
        sorted_values[np.minimum(np.searchsorted(sorted_values, values), len(sorted_values) - 1)] == values
    )

"""A log in memory: all users' histories in one packed array."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import SeqrecError
from .hashing import hash_ids
from .histories import Fields, IndexArray, compute_offsets

# The attributes of a log that hold one value per event, or None. Splits and batches carry them under these names.
EVENT_FIELDS = ("times", "kinds")


class Unfiltered(NamedTuple):
    """The source of a filtered log, with the indices in it of the filtered log's `users` and events."""

    log: "Interactions"
    users: IndexArray
    event_indices: IndexArray


@dataclass(frozen=True, eq=False, repr=False)
class Interactions:
    """An interaction log: each user's items in time order. Create one with `read_interactions` or `from_histories`.

    The history of user `u` is `item_ids[items[offsets[u] : offsets[u + 1]]]`, oldest first.

    Args:
        user_ids: `[users]`, the distinct user ids, sorted by the length of their text and then by its bytes.
        item_ids: `[items]`, the distinct item ids, sorted in the same way.
        items: `[events]` int64 indices into `item_ids`, grouped by user.
        offsets: `[users + 1]` int64 offsets into `items`.
        times: `[events]`, the source's numbers, or Unix microseconds for dates. Default: None, for no times.
        notes: Messages about how the source was interpreted and filtered. Default: none.
        reading: How the source was read. A model stores this, and reads later logs in the same way. Default: empty.
        unfiltered: The log before its filters, whose items still count as seen. Default: None.
        filter_input: The `log` and `k_core` that `apply_filters` was called with, if it collapsed repeats in a log
            with tied times. That result depends on the order of the ties, so a caller that reorders them must filter
            this log again. Default: None.
        kinds: `[events]` int16 indices into `kind_names`, or -1 for a missing event type. Default: None.
        kind_names: The names of the event types. Default: none.
        is_source_reversed: Whether the source listed the newest events first. Default: False.
        dropped_options: The options of a model's `reading` for which the source has no column. Default: none.
    """

    user_ids: pa.Array
    item_ids: pa.Array
    items: IndexArray
    offsets: IndexArray
    times: NDArray[Any] | None = None
    notes: tuple[str, ...] = ()
    reading: Mapping[str, Any] = field(default_factory=dict)
    unfiltered: Unfiltered | None = None
    filter_input: "tuple[Interactions, int | None] | None" = None
    kinds: NDArray[np.int16] | None = None
    kind_names: tuple[str, ...] = ()
    is_source_reversed: bool = False
    dropped_options: tuple[str, ...] = ()

    @classmethod
    def from_histories(cls, histories: Mapping[Any, Iterable[Any]]) -> Self:
        """Build a log without times.

        Args:
            histories: `{user id: [item ids, oldest first]}`. Ids are strings or integers. Histories may be empty.

        Returns:
            The log, with every user of `histories`.

        Raises:
            SeqrecError: A history is not an ordered collection, an id has another type, or two user ids have the
                same text.
        """
        lists = []
        for user, history in histories.items():
            if isinstance(history, str | bytes | Mapping | set | frozenset) or not isinstance(history, Iterable):
                raise SeqrecError(f"The history of user {user!r} must be a list of item ids, not {history!r}.")
            lists.append(list(history))
        user_ids, user_rows = factorize_ids(to_id_array(list(histories), "user"))
        if len(user_ids) < len(lists):
            duplicate = user_ids[np.bincount(user_rows).argmax()].as_py()
            raise SeqrecError(f"histories has one user twice, as a number and as a string: {duplicate!r}.")
        lists = [lists[position] for position in np.argsort(user_rows)]
        item_ids, items = factorize_ids(to_id_array([item for history in lists for item in history], "item"))
        return cls(user_ids, item_ids, items, compute_offsets([len(history) for history in lists]))

    @property
    def num_users(self) -> int:
        return len(self.user_ids)

    @property
    def num_items(self) -> int:
        return len(self.item_ids)

    @property
    def num_events(self) -> int:
        return len(self.items)

    @property
    def lengths(self) -> IndexArray:
        return np.diff(self.offsets)

    @property
    def fields(self) -> Fields:
        """The `EVENT_FIELDS` that are not None, by name."""
        return {name: values for name in EVENT_FIELDS if (values := getattr(self, name)) is not None}

    def take_fields(self, events: NDArray[Any]) -> dict[str, Any]:
        """Return `fields` indexed by `events`, as keyword arguments for `replace`."""
        return {name: values[events] for name, values in self.fields.items()}

    def reorder_event_types(self, names: tuple[str, ...]) -> Self:
        """Return the same log with `kind_names` reordered to start with `names`."""
        if self.kinds is None or self.kind_names[: len(names)] == names:
            return self
        order = tuple(dict.fromkeys([*names, *self.kind_names]))
        indices = np.array([*map(order.index, self.kind_names), -1], np.int16)
        return replace(self, kinds=indices[self.kinds], kind_names=order)

    def match_event_types(self, names: tuple[str, ...]) -> NDArray[np.bool_] | None:
        """Mask the events whose type is in `names` or missing. None if `names` is empty, or `kinds` is None."""
        if self.kinds is None or not names:
            return None
        return np.array([*(name in names for name in self.kind_names), True])[self.kinds]

    @cached_property
    def user_hashes(self) -> NDArray[np.uint64]:
        return hash_ids(self.user_ids)

    @cached_property
    def item_hashes(self) -> NDArray[np.uint64]:
        return hash_ids(self.item_ids)

    def histories(self) -> dict[Any, list[Any]]:
        """Return {user id: [item ids in time order]}."""
        events = np.array(self.item_ids.to_pylist(), dtype=object)[self.items].tolist()
        spans = pairwise(self.offsets.tolist())
        return {user: events[start:end] for user, (start, end) in zip(self.user_ids.to_pylist(), spans, strict=True)}

    def __repr__(self) -> str:
        return f"Interactions({self.num_users:,} users, {self.num_items:,} items, {self.num_events:,} events)"


def factorize_ids(ids: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, IndexArray]:
    """Return the distinct ids and each input's index into them.

    Shorter text comes first, then byte order: whole numbers are in numeric order, as integers or as text.
    """
    encoded = pa.chunked_array(ids).dictionary_encode().combine_chunks()
    text = encoded.dictionary.cast(pa.string())
    keys = pa.table({"length": pc.binary_length(text), "text": text})
    order = pc.sort_indices(keys, [("length", "ascending"), ("text", "ascending")])
    rows = np.empty(len(order), np.int64)
    rows[order.to_numpy()] = np.arange(len(order))
    return encoded.dictionary.take(order), rows[encoded.indices.to_numpy()]


def to_id_array(ids: list[Any], role: str) -> pa.Array:
    """Return 64-bit integers if every id fits, else strings. `role` names the ids in errors."""
    id_types = set(map(type, ids))
    for id_type in id_types:
        if id_type is bool or not issubclass(id_type, str | Integral):
            example = next(value for value in ids if type(value) is id_type)
            raise SeqrecError(f"Each {role} id must be text or an integer, not {example!r}.")
    if ids and not any(issubclass(id_type, str) for id_type in id_types):
        numbers = list(map(int, ids))
        if min(numbers) >= -(2**63) and max(numbers) < 2**63:
            return pa.array(numbers, pa.int64())
        if min(numbers) >= 0 and max(numbers) < 2**64:
            return pa.array(numbers, pa.uint64())
    return pa.array(list(map(str, ids)), pa.string())

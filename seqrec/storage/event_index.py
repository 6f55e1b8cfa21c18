"""Hashes that identify the data of a run without storing it."""

import hashlib
from collections.abc import Collection
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.features import ItemFeatures
from ..data.hashing import mix_bits
from ..data.histories import IndexArray, compute_ordinals, compute_owner_indices, is_in_sorted
from ..data.inputs import to_seconds
from ..data.interactions import Interactions
from ..data.splits import Split

HashArray = NDArray[np.uint64]
# Two timestamps whose ratio exceeds this are in different units.
_UNIT_RATIO = 10
_PREFIX_LENGTH = 3
_MIN_SHIFTED_USERS = 5


def compute_fingerprint(
    log: Interactions, split: Split, fields: Collection[str] = (), features: ItemFeatures | None = None
) -> str:
    """Hash everything that a run reads. `fields` are the log's event fields that it uses."""
    digest = hashlib.sha256()
    split_lengths = (split.train.lengths, split.validation.histories.lengths, split.test.histories.lengths)
    for array in (log.user_hashes, log.item_hashes, log.items, log.offsets, *split_lengths):
        digest.update(np.ascontiguousarray(array, "<u8").data)
    for values in split.train.select_fields(fields).fields.values():
        digest.update(np.ascontiguousarray(values).data)
    if features is not None:
        # The vectors' last bits differ between machines, but their norms to two decimals rarely do.
        norms = np.linalg.norm(features.vectors, axis=1).astype(np.float64)
        digest.update(repr((features.columns, np.round(np.resize(norms, 8), 2).tolist())).encode())
        digest.update(features.tags.tobytes())
    return digest.hexdigest()


class EventState(IntEnum):
    """Which parts of a model have used an event. Each state includes the lower ones. The values are stored."""

    NEW = 0
    VALIDATED = 1  # in the co-occurrence tables
    COUNTED = 2  # in the popularity counts
    TRAINED = 3


class KnownEvents(NamedTuple):
    """The events of a log, matched with a `TrainedEventIndex`."""

    log: Interactions  # in the form that the model knows
    entries: IndexArray  # [events]: the position in the index, or -1
    states: NDArray[np.uint8]  # [events]
    prefix_lengths: IndexArray  # [users]: the events that cannot be test targets, up to the last one that is not new
    by_visit: bool  # the run held out whole visits


class TrainedEventIndex(NamedTuple):
    """One entry for each event that a model has seen, sorted by hash so that the events' order is not revealed.

    An event is identified by its user, item and time. Where the log or the entry has no time, a user's n-th event of
    an item matches the n-th entry of that pair.
    """

    pairs: HashArray  # of the user and the item
    time_keys: NDArray[np.uint32]  # a hash of the pair and the time, or 0 without a time
    states: NDArray[np.uint8]
    prefixes: HashArray  # of each user's first events in the training log
    time_range: tuple[float, float] | None = None  # of the training log, from `normalize_times`
    newest_time: float | None = None  # including the updates
    untimed_until: float | None = None  # if known, no entry without a time is later than this
    by_visit: bool | None = None  # of the run's split. None in format 1
    lacks_validation: bool = False  # format 1 has no entries for validation events

    @classmethod
    def from_run(cls, log: Interactions, split: Split, refit: bool, time_unit: float) -> "TrainedEventIndex":
        states = np.full(log.num_events, EventState.TRAINED if refit else EventState.NEW, np.uint8)
        if not refit:
            states[split.before_test.get_event_indices()] = EventState.VALIDATED
            states[split.train.get_event_indices()] = EventState.TRAINED
        times = None if log.times is None else normalize_times(log.times, time_unit)[states > EventState.NEW]
        time_range = None if times is None else (times.min().item(), times.max().item())
        prefixes = np.sort(_hash_prefixes(log)[1])
        empty = cls(prefixes[:0], np.zeros(0, np.uint32), states[:0], prefixes, time_range, by_visit=split.by_visit)
        return empty.add_events(log, np.full(log.num_events, -1), states, time_unit)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.states == EventState.TRAINED))

    def match_events(self, log: Interactions, time_unit: float) -> KnownEvents:
        pairs = _hash_pairs(log)
        entries = np.full(log.num_events, -1)
        is_free = np.ones(len(self.pairs), bool)
        is_later = np.zeros(log.num_events, bool)
        if log.times is not None:
            times = normalize_times(log.times, time_unit)
            timed_entries = self._match_keys(self.pairs + self.time_keys, pairs + _hash_times(pairs, times))
            if not self._has_other_clock(log, times, pairs, timed_entries):
                entries = timed_entries
                is_free = self.time_keys == 0
                if self.untimed_until is not None and not _is_other_unit(times.max(initial=0), self.untimed_until):
                    is_later = times > self.untimed_until
        is_unmatched = entries < 0
        entries[is_unmatched] = self._match_keys(self.pairs, pairs[is_unmatched], is_free)
        # In a log that lacks some older events, a later repeat would take the entry of one of those.
        if np.count_nonzero(entries[is_unmatched] >= 0) < np.count_nonzero(is_free):
            entries[is_unmatched & is_later] = -1
        states = np.append(self.states, np.uint8(EventState.NEW))[entries]
        return KnownEvents(
            log, entries, states, _compute_prefix_lengths(log, states > EventState.NEW), bool(self.by_visit)
        )

    def _match_keys(
        self, stored: HashArray, queries: HashArray, is_free: NDArray[np.bool_] | None = None
    ) -> IndexArray:
        """Match the n-th of equal `queries` with the n-th equal free entry, highest state first, or with -1."""
        entries = np.arange(len(stored)) if is_free is None else np.flatnonzero(is_free)
        entries = entries[np.lexsort((~self.states[entries], stored[entries]))]
        stored = stored[entries]
        order = np.argsort(queries, kind="stable")
        queries = queries[order]
        positions = np.searchsorted(stored, queries) + compute_ordinals(queries)
        is_match = positions < np.searchsorted(stored, queries, side="right")
        result = np.full(len(queries), -1)
        result[order[is_match]] = entries[positions[is_match]]
        return result

    def _has_other_clock(self, log: Interactions, times: NDArray[Any], pairs: HashArray, entries: IndexArray) -> bool:
        """Whether the log repeats the training histories with other times, such as another zone's or dates only."""
        if self.time_range is None or not log.num_events:
            return False
        oldest, newest = self.time_range
        if not (times.min() <= newest and times.max() >= oldest) and not _is_other_unit(times.max(), newest):
            return False
        first_events, prefixes = _hash_prefixes(log)
        shifted_count = np.count_nonzero(is_in_sorted(prefixes, self.prefixes) & (entries[first_events] < 0))
        known_count = np.count_nonzero(is_in_sorted(pairs[first_events], self.pairs))
        return bool(shifted_count >= _MIN_SHIFTED_USERS and 2 * shifted_count > known_count)

    def add_events(
        self, log: Interactions, entries: IndexArray, states: NDArray[np.uint8], time_unit: float
    ) -> "TrainedEventIndex":
        """Set the `states` of the log's events, whose `entries` come from `match_events`."""
        old_states = self.states.copy()
        old_states[entries[entries >= 0]] = states[entries >= 0]
        is_added = (entries < 0) & (states > EventState.NEW)
        pairs = _hash_pairs(log)[is_added]
        time_keys = np.zeros(len(pairs), np.uint32)
        newest_time = self.newest_time
        if log.times is not None and is_added.any():
            times = normalize_times(log.times, time_unit)[is_added]
            time_keys = _hash_times(pairs, times)
            newest_time = times.max().item() if newest_time is None else max(newest_time, times.max().item())
        pairs = np.append(self.pairs, pairs)
        time_keys = np.append(self.time_keys, time_keys)
        order = np.lexsort((time_keys, pairs))
        return self._replace(
            pairs=pairs[order],
            time_keys=time_keys[order],
            states=np.append(old_states, states[is_added])[order],
            newest_time=newest_time,
            untimed_until=None if log.times is None and is_added.any() else self.untimed_until,
            lacks_validation=False,
        )


def normalize_times(times: NDArray[Any], time_unit: float) -> NDArray[Any]:
    """Convert Unix times of any resolution to whole seconds. Other times are unchanged."""
    seconds = None if time_unit else to_seconds(times, 0)
    return times if seconds is None else seconds


def _compute_prefix_lengths(log: Interactions, mask: NDArray[np.bool_]) -> IndexArray:
    """Return each user's number of events up to and including the last one in `mask`."""
    last_ends = np.maximum.accumulate(np.append(0, np.arange(1, log.num_events + 1) * mask))
    return np.maximum(last_ends[log.offsets[1:]] - log.offsets[:-1], 0)


def _is_other_unit(time: float, reference: float) -> bool:
    return bool(time > _UNIT_RATIO * reference > 0)


def _hash_pairs(log: Interactions) -> HashArray:
    return mix_bits(log.user_hashes)[compute_owner_indices(log.offsets)] + log.item_hashes[log.items]


def _hash_times(pairs: HashArray, times: NDArray[Any]) -> NDArray[np.uint32]:
    return np.maximum(mix_bits(pairs + mix_bits(times.astype(np.float64).view(np.uint64))).astype(np.uint32), 1)


def _hash_prefixes(log: Interactions) -> tuple[IndexArray, HashArray]:
    """Return the first event of each user with enough events, and a hash of the user and the first items."""
    is_long = log.lengths >= _PREFIX_LENGTH
    starts = log.offsets[:-1][is_long]
    hashes = log.user_hashes[is_long]
    for position in range(_PREFIX_LENGTH):
        hashes = mix_bits(hashes) + log.item_hashes[log.items[starts + position]]
    return starts, hashes

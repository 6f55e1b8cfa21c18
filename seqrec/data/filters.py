"""Event filters. Each one adds a note with the number of events that it removed."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..errors import SeqrecError
from .histories import Histories, IndexArray, compute_offsets, compute_owner_indices
from .interactions import Interactions, Unfiltered


def filter_log(log: Interactions, keep: NDArray[np.bool_], reason: str, *, keep_users: bool = False) -> Interactions:
    """Keep the events where `keep` is true. Drop the items without events, and the users too unless `keep_users`."""
    if log.num_events and not keep.any():
        raise SeqrecError(f"{reason} removes all {log.num_events:,} events.")
    lengths = np.bincount(compute_owner_indices(log.offsets)[keep], minlength=log.num_users)
    items = log.items[keep]
    users_left = (lengths > 0) | keep_users
    items_left = np.bincount(items, minlength=log.num_items) > 0
    note = (
        f"{reason} removed {log.num_events - len(items):,} events, {np.count_nonzero(~users_left):,} users "
        f"and {np.count_nonzero(~items_left):,} items."
    )
    source_log, users, event_indices = log.unfiltered or (log, np.arange(log.num_users), np.arange(log.num_events))
    return replace(
        log,
        user_ids=log.user_ids.filter(users_left),
        item_ids=log.item_ids.filter(items_left),
        items=(np.cumsum(items_left) - 1)[items],
        offsets=compute_offsets(lengths[users_left]),
        notes=(*log.notes, note),
        unfiltered=Unfiltered(source_log, users[users_left], event_indices[keep]),
        filter_input=None,
        **log.take_fields(keep),
    )


def apply_filters(log: Interactions, collapse_repeats: bool, k_core: int | None) -> Interactions:
    """Collapse repeats, then compute the k-core. Sets `filter_input` if the result depends on the order of ties."""
    result = remove_repeats(log) if collapse_repeats else log
    result = result if k_core is None else compute_k_core(result, k_core, collapse_repeats=collapse_repeats)
    has_ties = collapse_repeats and log.times is not None and (np.diff(log.times) == 0).any()
    return replace(result, filter_input=(log, k_core)) if has_ties else result


def remove_repeats(log: Interactions) -> Interactions:
    """Keep the first of each run of one item in a history."""
    collapsed = filter_log(
        log, _find_run_starts(compute_owner_indices(log.offsets), log.items), "Collapsing repeats", keep_users=True
    )
    # Every item is still in its user's history.
    return collapsed if log.unfiltered else replace(collapsed, unfiltered=None)


def compute_k_core(log: Interactions, k: int, *, collapse_repeats: bool) -> Interactions:
    """Remove users and items with fewer than `k` events, iterating to a fixed point."""
    events = np.arange(log.num_events)
    users = compute_owner_indices(log.offsets)
    items = log.items
    while True:
        is_retained = (np.bincount(users) >= k)[users] & (np.bincount(items) >= k)[items]
        if collapse_repeats:  # removing B from A B A makes a new repeat
            is_retained &= _find_run_starts(users, items)
        if is_retained.all():
            break
        events = events[is_retained]
        users = users[is_retained]
        items = items[is_retained]
    keep = np.zeros(log.num_events, bool)
    keep[events] = True
    return filter_log(log, keep, f"The {k}-core")


def select_users(log: Interactions, users: IndexArray) -> Interactions:
    histories = Histories.from_log(log).take(users)
    event_indices = histories.get_event_indices()
    origin = log.unfiltered
    return replace(
        log,
        user_ids=log.user_ids.take(users),
        items=log.items[event_indices],
        offsets=compute_offsets(histories.lengths),
        unfiltered=origin and Unfiltered(origin.log, origin.users[users], origin.event_indices[event_indices]),
        **log.take_fields(event_indices),
    )


def restore_filtered_users(log: Interactions) -> Interactions:
    """Restore, with empty histories, the users whose events were all filtered out."""
    if log.unfiltered is None:
        return log
    source_log, _, event_indices = log.unfiltered
    unfiltered = Unfiltered(source_log, np.arange(source_log.num_users), event_indices)
    return replace(
        log,
        user_ids=source_log.user_ids,
        offsets=np.searchsorted(event_indices, source_log.offsets),
        unfiltered=unfiltered,
    )


def _find_run_starts(users: IndexArray, items: IndexArray) -> NDArray[np.bool_]:
    return np.asarray((np.diff(users, prepend=-1) != 0) | (np.diff(items, prepend=-1) != 0))

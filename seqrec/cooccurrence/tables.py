"""Counts which items occur together, and which items were popular at each time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.settings import Settings
from ..data.histories import Histories, IndexArray, compute_offsets, compute_ordinals, compute_owner_indices
from ..data.inputs import NO_TIME, add_input_fields
from .popularity import compute_decayed_counts, compute_half_life, compute_snapshot_interval

MAX_NEIGHBOURS = 128
RELATIONS = ("next", "after", "before")
HALF_LIFE_FACTORS = {"now": 1, "lately": 10, "instant": 0.2}  # stored tables may lack the last
_MAX_POPULAR_ITEMS = 128
# Two events of a history co-occur up to this distance, with the weight distance ** -0.5.
_MAX_DISTANCE = 10
_EVENTS_PER_PASS = 2**16
_MAX_STORED_SNAPSHOTS = 2_000
PairWeights = tuple[IndexArray, NDArray[np.float32]]  # keys item * item_count + neighbour, and [keys, RELATIONS]


class CooccurrenceTables(NamedTuple):
    offsets: Tensor  # [items + 1]: the range of each item in `neighbours`, at most MAX_NEIGHBOURS long
    neighbours: Tensor  # [pairs + 1] int32. The last entry is padding
    strengths: Tensor  # [pairs + 1, RELATIONS]
    totals: Tensor  # [items]: event counts
    timestamps: Tensor  # [snapshots], ascending seconds. Empty if the log has no times
    popular_items: Tensor  # [snapshots, half-lives, items] int32: the top items before each timestamp, padded with -1
    decayed_counts: Tensor  # of `popular_items`

    def to(self, device: torch.device | str) -> "CooccurrenceTables":
        return CooccurrenceTables(*(tensor.to(device) for tensor in self))


def count_cooccurrences(
    histories: Histories,
    item_count: int,
    settings: Settings,
    *,
    base: CooccurrenceTables | None = None,
    is_new: NDArray[np.bool_] | None = None,
) -> CooccurrenceTables:
    """Count the events that `is_new` marks (default: all), and add them to the tables `base` if given."""
    histories = add_input_fields(histories, settings, ("seconds", "is_target"))
    indices = histories.get_event_indices()
    owners = compute_owner_indices(compute_offsets(histories.lengths))
    events = histories.events[indices]
    seconds = histories.fields["seconds"][indices]
    is_target = histories.fields["is_target"][indices]
    is_new = np.ones(len(events), bool) if is_new is None else is_new[indices]
    base = base and base.to("cpu")
    totals = np.bincount(events[is_target & is_new], minlength=item_count).astype(np.float32)
    if base:
        totals[: len(base.totals)] += base.totals.numpy()
    chunks = _count_pairs(events, owners, is_target, is_new, item_count, base)
    keys, strengths = zip(*(_select_strongest(pairs, item_count) for pairs in chunks), strict=True)
    items, neighbours = np.divmod(np.concatenate(keys), item_count)
    is_timed = is_target & is_new & (seconds != NO_TIME)
    arrays = (
        compute_offsets(np.bincount(items, minlength=item_count)),
        np.append(neighbours, 0).astype(np.int32),
        np.vstack([*strengths, np.zeros((1, len(RELATIONS)), np.float32)]),
        totals,
        *_take_snapshots(events[is_timed], seconds[is_timed], item_count, compute_half_life(int(totals.sum())), base),
    )
    return CooccurrenceTables(*map(torch.from_numpy, arrays)).to(settings.device)


def add_snapshots(tables: CooccurrenceTables, histories: Histories, settings: Settings) -> CooccurrenceTables:
    """Extend only the popularity snapshots by the events of `histories`, as a live counter would."""
    histories = add_input_fields(histories, settings, ("seconds", "is_target")).compact()
    is_timed = histories.fields["is_target"] & (histories.fields["seconds"] != NO_TIME)
    if not len(tables.timestamps) or not is_timed.any():
        return tables
    events = histories.events[is_timed]
    half_life = compute_half_life(int(tables.totals.sum()))
    base = tables._replace(**{name: getattr(tables, name).cpu() for name in tables._fields[-3:]})
    arrays = _take_snapshots(events, histories.fields["seconds"][is_timed], len(tables.totals), half_life, base)
    return CooccurrenceTables(*tables[:-3], *(torch.from_numpy(array).to(tables.totals.device) for array in arrays))


def select_items(tables: CooccurrenceTables, items: IndexArray) -> CooccurrenceTables:
    """Keep only the ascending `items`, and renumber them."""
    offsets, neighbours, strengths, totals, timestamps, popular_items, counts = (x.numpy() for x in tables.to("cpu"))
    new_indices = np.full(len(totals) + 1, -1, np.int32)  # the last entry maps the padding
    new_indices[items] = np.arange(len(items))
    owners = new_indices[compute_owner_indices(offsets)]
    pairs = np.flatnonzero((owners >= 0) & (new_indices[neighbours[:-1]] >= 0))
    arrays = (
        compute_offsets(np.bincount(owners[pairs], minlength=len(items))),
        np.append(new_indices[neighbours[pairs]], np.int32(0)),
        strengths[np.append(pairs, -1)],
        totals[items],
        timestamps,
        new_indices[popular_items],
        counts,
    )
    return CooccurrenceTables(*map(torch.from_numpy, arrays)).to(tables.totals.device)


def _count_pairs(
    events: IndexArray,
    owners: IndexArray,
    is_target: NDArray[np.bool_],
    is_new: NDArray[np.bool_],
    item_count: int,
    base: CooccurrenceTables | None,
) -> Iterator[PairWeights]:
    """Yield the pairs of one range of items at a time, which bounds the memory."""
    order = np.argsort(events, kind="stable")
    item_offsets = compute_offsets(np.bincount(events, minlength=item_count))
    bounds = np.unique([0, *np.searchsorted(item_offsets, np.arange(0, len(events), _EVENTS_PER_PASS)), item_count])
    distances = np.array([distance for distance in range(-_MAX_DISTANCE, _MAX_DISTANCE + 1) if distance])
    weights = np.stack([distances == 1, distances > 0, distances < 0], 1) * np.abs(distances)[:, None] ** -0.5
    events, owners = np.pad([events, owners + 1], [(0, 0), (0, _MAX_DISTANCE)])
    is_target, is_new = np.pad([is_target, is_new], [(0, 0), (0, _MAX_DISTANCE)])
    for low, high in pairwise(bounds):
        centres = order[item_offsets[low] : item_offsets[high], None]
        others = centres + distances
        is_counted = (owners[others] == owners[centres]) & is_target[others] & (is_new[others] | is_new[centres])
        # A sort is several times faster than an argsort, so the distance is packed into the key.
        keys = ((events[centres] - low) * item_count + events[others]) * len(distances) + np.arange(len(distances))
        keys = np.sort(keys[is_counted])
        values = weights.astype(np.float32)[keys % len(distances)]
        keys = keys // len(distances) + low * item_count
        if base and low < len(base.totals):
            offsets = base.offsets[low : high + 1].numpy()
            span = slice(offsets[0], offsets[-1])
            keys = np.append(keys, (low + compute_owner_indices(offsets)) * item_count + base.neighbours[span].numpy())
            merge_order = np.argsort(keys, kind="stable")
            keys = keys[merge_order]
            values = np.vstack([values, base.strengths[span].numpy()])[merge_order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        yield keys[starts], np.add.reduceat(values, starts) if len(starts) else values


def _select_strongest(pairs: PairWeights, item_count: int) -> PairWeights:
    keys, strengths = pairs
    # Positive floats have the order of their bit patterns.
    descending = 2**31 - 1 - (strengths[:, 1] + strengths[:, 2] / 2).view(np.int32)
    order = np.argsort(keys // item_count << 31 | descending, kind="stable")
    selected = order[compute_ordinals(keys // item_count) < MAX_NEIGHBOURS]
    return keys[selected], strengths[selected]


def _take_snapshots(
    events: IndexArray, seconds: IndexArray, item_count: int, half_life: float, base: CooccurrenceTables | None
) -> list[NDArray[Any]]:
    """Return the last three tables. A snapshot counts earlier events only: the first has none, and the last has all."""
    previous = [tensor.numpy() for tensor in base[-3:]] if base and len(base.timestamps) else None
    order = np.argsort(seconds, kind="stable")
    events = events[order]
    seconds = np.maximum(seconds[order], previous[0][-1] if previous else NO_TIME)
    interval = compute_snapshot_interval(len(events), item_count)
    timestamps = np.unique(np.append(seconds[::interval], seconds[-1:] + 1))
    k = min(_MAX_POPULAR_ITEMS, item_count)
    factors = list(HALF_LIFE_FACTORS.values())[: previous[1].shape[1] if previous else None]
    popular_items = np.full((len(timestamps), len(factors), _MAX_POPULAR_ITEMS), -1, np.int32)
    decayed_counts = np.zeros(popular_items.shape, np.float32)
    for column, factor in enumerate(factors):
        initial = np.zeros(item_count + 1)  # the last entry receives the padding
        if previous:
            initial[previous[1][-1, column]] = previous[2][-1, column]
        ends = np.searchsorted(seconds, timestamps)
        for row, counts in enumerate(compute_decayed_counts(events, ends, factor * half_life, initial[:-1])):
            top_counts, top_items = (tensor.numpy() for tensor in torch.from_numpy(counts).topk(k))
            popular_items[row, column, :k] = np.where(top_counts > 0, top_items, -1)
            decayed_counts[row, column, :k] = top_counts
    tables: list[NDArray[Any]] = [timestamps, popular_items, decayed_counts]
    if not previous:
        return tables
    # Dropping every second one of the oldest snapshots bounds the size under daily updates.
    dropped = np.arange(1, 2 * max(0, len(previous[0]) + len(timestamps) - _MAX_STORED_SNAPSHOTS), 2)
    return [np.delete(np.concatenate(pair), dropped, 0) for pair in zip(previous, tables, strict=True)]

"""Migrations from format 1.

Its models and runs identify their events as its reader produced them. That reader kept `.0` on ids, did not reverse a
file that runs from new to old, and ordered ties by a hash if they were listed in item-id order.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ..config.settings import Settings
from ..data.filters import apply_filters, remove_repeats
from ..data.hashing import mix_bits
from ..data.histories import IndexArray, compute_owner_indices
from ..data.interactions import Interactions
from ..data.splits import Split, has_visits, split_log
from .event_index import KnownEvents, TrainedEventIndex
from .formats import select_by_prefix


def migrate_model(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Fill in what format 1 lacks, in place. A model that was loaded from it and saved again lacks some of it too."""
    tensors.setdefault("popularity_without_bots", tensors["popularity"].clone())
    description.setdefault("provenance", {})
    description.setdefault("reading", {})
    if description["format_version"] == 1:
        add_recall(description["metrics"])


def add_recall(metrics: dict[str, Any]) -> None:
    """Format 1 had one target per user, so recall equals HR."""
    for by_part in (metrics, *metrics.get("baselines", {}).values()):
        for values in (by_part.get(part, {}) for part in ("validation", "test")):
            values |= {name.replace("hr@", "recall@"): value for name, value in values.items() if "hr@" in name}


def add_optimizer_state(tensors: dict[str, Tensor]) -> None:
    """Format 1 has no AdamW state for a parameter that never had a gradient."""
    for name, average in select_by_prefix(tensors, "average/").items():
        tensors.setdefault(f"step/{name}", torch.zeros(()))
        for key in {f"exp_avg/{name}", f"exp_avg_sq/{name}"} - tensors.keys():
            tensors[key] = torch.zeros_like(average)


def iter_splits(log: Interactions, settings: Settings) -> Iterator[tuple[Interactions, Split]]:
    """Yield each form that the log of a run may have had, with its split of one target per user."""
    for variant in chain.from_iterable(map(_iter_tie_orders, chain([log], _iter_id_spellings(log)))):
        split = split_log(replace(variant, unfiltered=None), settings, by_visit=False)
        validation, test = (targets.take_last_per_user() for targets in (split.validation, split.test))
        yield variant, split._replace(validation=validation, test=test)


def migrate_match(index: TrainedEventIndex, known: KnownEvents, settings: Settings, is_refit: bool) -> KnownEvents:
    """Correct `index.match_events` for a model that was first trained in format 1."""
    match_events = partial(index.match_events, time_unit=settings.time_unit)
    if not known.states.any():
        known = next((match for match in map(match_events, _iter_id_spellings(known.log)) if match.states.any()), known)
    if index.lacks_validation:
        # It does not record how ties were ordered, or whether repeats were collapsed. A wrong guess leaves gaps.
        variants = (x for order in _iter_tie_orders(known.log) for x in (order, remove_repeats(order)))
        known = min(map(match_events, variants), key=_count_gaps)
        if not is_refit:
            known = known._replace(prefix_lengths=_skip_validation_events(known, settings))
    if index.by_visit is None:
        known = known._replace(by_visit=settings.split != "leave_one_out" and has_visits(known.log))
    return known


def _count_gaps(known: KnownEvents) -> int:
    return int(known.prefix_lengths.sum() - np.count_nonzero(known.states))


def _skip_validation_events(known: KnownEvents, settings: Settings) -> IndexArray:
    """They have no hashes, but they follow the trained events, and the log can only have grown."""
    lengths = known.prefix_lengths
    if settings.split == "time" and lengths.any():
        return np.maximum(lengths, split_log(known.log, settings).before_test.lengths)
    return np.minimum(lengths + (lengths > 0), known.log.lengths)


def _iter_id_spellings(log: Interactions) -> Iterator[Interactions]:
    """Yield the log with `.0` appended to each combination of the id columns that hold only integers."""
    columns = [name for name in ("user_ids", "item_ids") if _are_integers(getattr(log, name))]
    for names in chain(combinations(columns, 1), combinations(columns, 2)):
        yield _append_point_zero(log, names)


def _iter_tie_orders(log: Interactions) -> Iterator[Interactions]:
    """Yield the log with its ties in each order that they may have had, the most likely first."""
    # The order decides which events are repeats, so the filters run again.
    source, k_core = log.filter_input or (log, None)
    if source.times is None:
        yield log
        return
    users = compute_owner_indices(source.offsets)
    is_tie = (np.diff(users) == 0) & (np.diff(source.times) == 0)
    visits = np.cumsum(np.append(False, ~is_tie))
    file_order = np.arange(source.num_events) * (-1 if log.is_source_reversed else 1)
    hash_order = mix_bits(mix_bits(source.user_hashes)[users] ^ source.item_hashes[source.items])
    # A filter may have changed how the ties look, so the other order is possible too.
    for key in (hash_order, file_order) if _is_in_id_order(source, is_tie) else (file_order, hash_order):
        order = np.lexsort((key, visits))
        reordered = replace(source, items=source.items[order], **source.take_fields(order))
        yield replace(apply_filters(reordered, log.filter_input is not None, k_core), notes=log.notes, unfiltered=None)


def _are_integers(ids: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(ids.cast(pa.string()), r"^-?\d+$")).as_py())


def _append_point_zero(log: Interactions, names: tuple[str, ...]) -> Interactions:
    ids = {name: pc.binary_join_element_wise(getattr(log, name).cast(pa.string()), ".0", "") for name in names}
    filter_input = log.filter_input and (_append_point_zero(log.filter_input[0], names), log.filter_input[1])
    return replace(log, filter_input=filter_input, **ids)


def _is_in_id_order(log: Interactions, is_tie: np.ndarray) -> bool:
    """Whether 95% of at least 20 tied pairs are sorted by item id: as numbers or as text, in either direction."""
    is_distinct_tie = is_tie & (np.diff(log.items) != 0)
    earlier = log.items[:-1][is_distinct_tie]
    later = log.items[1:][is_distinct_tie]
    if len(earlier) < 20:
        return False
    text_ranks = pc.rank(log.item_ids.cast(pa.string())).to_numpy()
    ascending_shares = (np.mean(earlier < later), np.mean(text_ranks[earlier] < text_ranks[later]))
    return any(max(share, 1 - share) >= 0.95 for share in ascending_shares)

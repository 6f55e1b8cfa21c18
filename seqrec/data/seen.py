"""Seen items. A filtered event is neither an input nor a target, but its item still counts as seen."""

import numpy as np

from .histories import Histories
from .id_map import IdMap, map_known_items
from .interactions import Interactions, Unfiltered
from .targets import Targets, compute_visit_bounds


def get_unfiltered_histories(unfiltered: Unfiltered, catalogue: IdMap) -> Histories:
    """Return the unfiltered history of each user of the filtered log, as indices into `catalogue`."""
    source_log, users, _ = unfiltered
    return map_known_items(
        Histories.from_log(source_log).select_fields(()).take(users), catalogue.to_indices(source_log.item_ids)
    )


def add_filtered_events(targets: Targets, log: Interactions, by_visit: bool, catalogue: IdMap) -> Targets:
    """Return `targets` with `seen` set to the unfiltered events before each visit, as indices into `catalogue`."""
    if log.unfiltered is None:
        return targets
    source_log, users, event_indices = log.unfiltered
    bounds = compute_visit_bounds(source_log, by_visit)
    starts = source_log.offsets[users[targets.users]]
    ends = bounds[np.searchsorted(bounds, event_indices[targets.visits.starts], side="right") - 1]
    seen = Histories(source_log.items, starts, ends - starts)
    return targets._replace(seen=map_known_items(seen, catalogue.to_indices(source_log.item_ids)))

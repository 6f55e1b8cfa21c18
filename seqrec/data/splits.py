"""The split of a log into training, validation and test events."""

from typing import NamedTuple

import numpy as np

from ..config.settings import Settings
from .histories import Histories, IndexArray, compute_offsets
from .id_map import IdMap
from .interactions import Interactions
from .periods import compute_period_ends
from .seen import add_filtered_events
from .targets import Targets, compute_visit_bounds, make_targets

# Whole visits are held out if at least this share of the users with three or more events has several visits.
_RETURNING_SHARE = 0.05


class Split(NamedTuple):
    train: Histories  # one for every user
    validation: Targets
    test: Targets
    before_test: Histories  # one for every user
    by_visit: bool  # if false, each event is a separate target, even where times are tied

    @property
    def untested_user_count(self) -> int:
        tested = np.zeros(len(self.train.lengths), bool)
        tested[self.validation.users] = tested[self.test.users] = True
        return int(np.count_nonzero(~tested))


def split_log(log: Interactions, settings: Settings, *, by_visit: bool | None = None) -> Split:
    """Split by the method `settings.split`. `by_visit` defaults to whether the times distinguish visits."""
    if by_visit is None:
        by_visit = settings.split != "leave_one_out" and has_visits(log)
    bounds = compute_visit_bounds(log, by_visit)
    lengths = log.lengths
    is_target = log.match_event_types(settings.target_kinds)
    if settings.split == "time":
        train_end, validation_end = compute_period_ends(log, settings)
    else:
        with_target = (
            slice(None) if is_target is None else np.append(np.diff(compute_offsets(is_target)[bounds]) > 0, True)
        )
        train_end, validation_end = _find_last_visit_starts(log, bounds[with_target])
    item_map = IdMap(log.item_ids)
    histories = Histories.from_log(log)
    validation, test = (
        add_filtered_events(make_targets(log, bounds, begin, end), log, by_visit, item_map).select_events(is_target)
        for begin, end in ((train_end, validation_end), (validation_end, lengths))
    )
    return Split(
        histories._replace(lengths=train_end), validation, test, histories._replace(lengths=validation_end), by_visit
    )


def has_visits(log: Interactions) -> bool:
    """False if there are no times, or if they are so coarse that nearly every history is a single visit."""
    if log.times is None:
        return False
    return _has_returning_users(log, np.diff(np.searchsorted(compute_visit_bounds(log, True), log.offsets)), 2)


def _has_returning_users(log: Interactions, visits: IndexArray, min_visits: int) -> bool:
    long_enough = log.lengths >= 3
    return bool(np.count_nonzero(visits[long_enough] >= min_visits) >= _RETURNING_SHARE * np.count_nonzero(long_enough))


def _find_last_visit_starts(log: Interactions, bounds: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return each user's event count before the last two visits, and before the last. Visits start at `bounds`."""
    ends = np.searchsorted(bounds, log.offsets)
    visits = np.diff(ends)
    validated = visits >= 3
    tested = validated if _has_returning_users(log, visits, 3) else (visits >= 2) & (log.lengths >= 3)
    last = ends[1:] - tested
    train_end, validation_end = (np.minimum(bounds[cut], log.offsets[1:]) for cut in (last - validated, last))
    return train_end - log.offsets[:-1], validation_end - log.offsets[:-1]

"""The statistics of a log that the defaults depend on. Neither a few users nor the test events can change them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config.profile import LogProfile
from ..data.histories import Histories, compute_offsets, compute_owner_indices, is_in_sorted
from ..data.inputs import estimate_time_unit
from ..data.splits import Split
from ..data.targets import Targets

# An outlier's history is this many times as long as any but the longest few: a count, or a share if that is more.
_OUTLIER_FACTOR = 5
_TRIMMED_USERS = 3
_TRIMMED_SHARE = 0.01
# From this many items the full softmax is too slow, so the outliers' items count too.
_HUGE_CATALOGUE = 200_000
# Validation needs the minimum count and the minimum share of the users, or else the sufficient count.
_MIN_VALIDATION_USERS = 20
_MIN_VALIDATION_SHARE = 0.05
_SUFFICIENT_VALIDATION_USERS = 1_000


class DatasetStatistics(NamedTuple):
    profile: LogProfile
    repeat_rate: float = 0.0  # the mean user's share of repeats: among the validation targets if `can_validate`
    can_validate: bool = True
    time_unit: float = 0.0


def compute_statistics(
    split: Split,
    item_count: int,
    event_types: tuple[str, ...] = (),
    eventless_item_count: int = 0,
    min_users: float | None = None,
) -> DatasetStatistics:
    """`eventless_item_count` items come from an item table only. They cost as much as any other in a softmax.

    `min_users` overrides the number of users that validation needs.
    """
    required_users = max(_MIN_VALIDATION_USERS, _MIN_VALIDATION_SHARE * np.count_nonzero(split.train.lengths))
    can_validate = bool(split.validation.num_users >= (min_users or min(required_users, _SUFFICIENT_VALIDATION_USERS)))
    if can_validate:
        repeat_rate = _compute_target_repeat_rate(split.validation, item_count)
    else:
        repeat_rate = _compute_repeat_rate(split.before_test, item_count)
    profile = _compute_profile(split, item_count, event_types)
    profile = profile._replace(items=profile.items + eventless_item_count)
    return DatasetStatistics(
        profile, repeat_rate, can_validate, estimate_time_unit(split.train) if profile.timed else 0.0
    )


def remove_outlier_users(histories: Histories) -> Histories:
    """Remove the histories that are extremely long, such as a crawler's, and the empty ones."""
    histories = histories.take(histories.lengths > 0)
    lengths = np.sort(histories.lengths)
    trimmed_count = min(max(_TRIMMED_USERS, int(_TRIMMED_SHARE * len(lengths))), (len(lengths) - 1) // 2)
    return (
        histories.take(histories.lengths <= _OUTLIER_FACTOR * lengths[-1 - trimmed_count])
        if len(lengths)
        else histories
    )


def _compute_profile(split: Split, item_count: int, event_types: tuple[str, ...]) -> LogProfile:
    train = split.train
    inliers = remove_outlier_users(train)
    active_items = np.count_nonzero(train.count_items(item_count))
    if active_items < _HUGE_CATALOGUE:
        active_items = np.count_nonzero(inliers.count_items(item_count))
    times = train.fields.get("times")
    types = train.fields.get("kinds")
    events = inliers.get_event_indices()
    tie_count = np.count_nonzero(np.diff(times[events]) == 0) if times is not None and split.by_visit else 0
    used_types = () if types is None else np.flatnonzero(np.bincount(types[train.get_event_indices()] + 1)[1:])
    return LogProfile(
        len(inliers.lengths),
        int(active_items),
        len(events),
        _compute_repeat_rate(inliers, item_count),
        times is not None,
        int(tie_count) / len(events),
        tuple(sorted(event_types[index] for index in used_types)),
    )


def _compute_repeat_rate(histories: Histories, item_count: int) -> float:
    histories = histories.take(histories.lengths > 0)
    distinct_counts = np.bincount(histories.compute_item_keys(item_count) // item_count)
    return _compute_trimmed_mean(1 - distinct_counts / histories.lengths)


def _compute_target_repeat_rate(validation: Targets, item_count: int) -> float:
    validation = validation.sample(max(validation.num_users, _SUFFICIENT_VALIDATION_USERS))
    events, offsets = validation.visits.pack()
    seen_keys = validation.seen.compute_item_keys(item_count)
    is_repeat = is_in_sorted(compute_owner_indices(offsets) * item_count + events, seen_keys)
    visit_rates = np.diff(compute_offsets(is_repeat)[offsets]) / validation.visits.lengths
    user_rates = np.bincount(validation.users, visit_rates * validation.weights)
    return _compute_trimmed_mean(user_rates[np.unique(validation.users)])


def _compute_trimmed_mean(rates: NDArray[Any]) -> float:
    return float(np.sort(rates)[: len(rates) - min(_TRIMMED_USERS, len(rates) // 10)].mean())

"""Chooses how a log is split, and describes what the metrics of that split include."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from ..config.settings import CUT_SETTINGS, Settings
from ..data.interactions import Interactions
from ..data.splits import Split, split_log
from ..data.unix_time import EPOCH, detect_unix_resolution

# Each period of the time split needs targets of this share of the users, within these bounds.
_MIN_USER_SHARE = 0.01
_MIN_USERS_BOUNDS = (20, 200)
# Times restart for each user if the median user starts and ends before these shares of the log's time span.
_EARLY_START = 0.1
_EARLY_END = 0.75


def choose_split(log: Interactions, preset: str, requested: Mapping[str, Any]) -> tuple[str, Split, list[str]]:
    """Return the split's name, the split, and a note if the default time split is impossible."""
    options = {name: requested[name] for name in requested.keys() & {*CUT_SETTINGS, "target_kinds"}}
    notes = []
    if "split" in requested:
        method = requested["split"]
    elif any(options.get(name) for name in CUT_SETTINGS):
        method = "time"
    elif preset == "paper" or log.times is None:
        method = "leave_one_out"
    else:
        reason = "the times seem to restart for each user"
        if has_shared_clock(log):
            split = split_log(log, Settings(split="time", **options))
            user_count = min(split.validation.num_users, split.test.num_users)
            if user_count >= get_min_period_users(log.num_users):
                return "time", split, []
            reason = f"one of its last two periods has targets of only {user_count:,} users"
        method = "last_visit"
        notes = [f"The log is split by last_visit and not by time, because {reason}."]
    return method, split_log(log, Settings(split=method, **options)), notes


def get_min_period_users(user_count: int) -> float:
    return float(np.clip(_MIN_USER_SHARE * user_count, *_MIN_USERS_BOUNDS))


def has_shared_clock(log: Interactions) -> bool:
    """False without times, and for times that restart in each session."""
    if log.times is None:
        return False
    start, median, end = np.quantile(log.times, [0.01, 0.5, 0.99])
    if detect_unix_resolution(median):
        return True
    bounds = np.unique(log.offsets)
    first, last = (np.median(log.times[events]) - start for events in (bounds[:-1], bounds[1:] - 1))
    return bool(first > _EARLY_START * (end - start) or last >= _EARLY_END * (end - start))


def describe_cuts(log: Interactions, split: Split) -> dict[str, str]:
    """Return the time split's cuts as values of the settings `validation_from` and `test_from`."""
    assert log.times is not None
    resolution = detect_unix_resolution(float(np.median(log.times)))
    cuts = {}
    for name, before in (("validation_from", split.train), ("test_from", split.before_test)):
        first_events = (before.starts + before.lengths)[before.lengths < log.lengths]
        time = log.times[first_events].min().item()
        is_date = resolution and detect_unix_resolution(time) == resolution
        cuts[name] = (EPOCH + timedelta(microseconds=time * 10**6 // resolution)).isoformat() if is_date else str(time)
    return cuts


def describe_future_events(log: Interactions, split: Split) -> list[str]:
    """Return a note if training includes events that are later than test targets."""
    if log.times is None or not len(split.test.users) or not has_shared_clock(log):
        return []
    test = split.test.histories
    share = np.mean(log.times[split.train.get_event_indices()] > np.median(log.times[test.starts + test.lengths]))
    return [
        f"This split trains on other users' events that are later than a test target: {share:.0%} of the training "
        "events for the median target. Its metrics can overstate the accuracy in use; split 'time' does not."
    ]

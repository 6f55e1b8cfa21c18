"""The validation and test cutoffs of the time split."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.settings import Settings
from ..errors import SeqrecError
from .histories import IndexArray, compute_offsets
from .interactions import Interactions
from .unix_time import EPOCH, detect_unix_resolution, parse_timestamp, to_unix_microseconds


def compute_period_ends(log: Interactions, settings: Settings) -> tuple[IndexArray, IndexArray]:
    """Return each user's event count before the validation period, and before the test period."""
    if (times := log.times) is None:
        raise SeqrecError("split 'time' needs event times, and this log has none. Name them with time_column.")
    ranks = [int(len(times) * (1 - periods * settings.holdout)) for periods in (2, 1)]
    if settings.test_from:
        test = _parse_cut("test_from", settings.test_from, times)
        rank = int(np.count_nonzero(times < test) * (1 - settings.holdout))
        validation = np.partition(times, rank)[rank]
    else:
        validation, test = np.partition(times, ranks)[ranks]
    if settings.validation_from:
        validation = _parse_cut("validation_from", settings.validation_from, times)
        if validation > test:
            raise SeqrecError(f"validation_from {settings.validation_from} is after the test period's start.")
    train_end, validation_end = (np.diff(compute_offsets(times < cut)[log.offsets]) for cut in (validation, test))
    return train_end, validation_end


def _parse_cut(name: str, text: str, times: NDArray[Any]) -> float:
    """Parse the setting `name`: a number in the unit of `times`, or a date, which is converted to that unit."""
    first = times.min().item()
    last = times.max().item()
    if isinstance(cut := parse_timestamp(text, name), datetime):
        if not (unit := detect_unix_resolution(float(np.median(times)))):
            raise SeqrecError(
                f"{name} must be numeric, because the log's times are no dates or Unix times; got {text!r}."
            )
        cut = to_unix_microseconds(cut) * unit // 10**6
        first, last = (min(max(time // unit, 0), 2**37) for time in (first, last))
        first, last = (f"{EPOCH + timedelta(seconds=time):%Y-%m-%d %H:%M:%S}" for time in (first, last))
    if not times.min() < cut <= times.max():
        raise SeqrecError(f"{name} {text} does not cut the log, whose times run from {first} to {last}.")
    return cut

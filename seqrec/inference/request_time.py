"""The `at` argument of a request."""

from collections.abc import Mapping
from datetime import date, datetime
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from ..data.histories import IndexArray
from ..data.inputs import NO_TIME, to_seconds
from ..data.unix_time import parse_timestamp, to_unix_microseconds
from ..errors import SeqrecError
from .item_filters import iter_user_values

Timestamp = date | np.datetime64 | str | float


def parse_request_times(at: Any, user_ids: pa.Array, time_unit: float) -> IndexArray:
    """Return each user's time in seconds, or NO_TIME where `at` gives none."""
    seconds = np.full(len(user_ids), NO_TIME)
    if isinstance(at, Mapping):
        for user, time in iter_user_values(at, "at", user_ids):
            seconds[user] = _parse_time(time, time_unit)
    elif at is not None:
        seconds[:] = _parse_time(at, time_unit)
    return seconds


def _parse_time(time: Any, time_unit: float) -> int:
    if isinstance(time, np.datetime64):
        time = time.astype("datetime64[us]").item()
    if isinstance(time, str | date):
        time = parse_timestamp(str(time), "at")
    if isinstance(time, datetime):
        if time_unit:
            raise SeqrecError(f"at must be numeric, because the model was trained on non-Unix timestamps; got {time}.")
        return to_unix_microseconds(time) // 10**6
    if isinstance(time, bool) or not isinstance(time, Real) or not abs(float(time)) < 2**63:
        raise SeqrecError(f"at must be a datetime or a number in the log's unit, or {{user id: either}}, not {time!r}.")
    seconds = to_seconds(np.array([time]), time_unit)
    if seconds is None:
        raise SeqrecError(f"The model was trained on dates or Unix times, and at is neither: {time!r}.")
    return int(seconds[0])

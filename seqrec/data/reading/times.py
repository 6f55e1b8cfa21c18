"""Convert time columns to numbers that sort in time order."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..histories import IndexArray
from ..unix_time import EPOCH, to_unix_microseconds
from .columns import classify_time_values, normalize_name
from .events import EventColumns
from .tables import SAMPLE_ROWS, InvalidValueError, format_option, get_text_sample, matches_all, reject_values
from .values import NUMBER, is_blank, parse_numbers

_UNREADABLE = np.iinfo(np.int64).min
_NOT_A_TIME = "{} is not a date or time like the others.", f" For another format, pass {format_option('time_format')}."
_PARTS = r"(?s)^(?P<day>.*?)(?:[T ,:]+(?P<clock>\d\d?:\d\d)(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?(?P<zone>.*))?$"
_YEAR_AFTER_CLOCK = r"( \d\d:\d\d.*) (\d{4})$"  # as in C's ctime
_DAY_ORDERS = {"day": "%d %m %y", "month": "%m %d %y", "year": "%y %m %d"}
_YEAR_LAST = ("%d%m%Y", "%m%d%Y")
_UNIT_SUFFIX = "(year|month|day|hour|minute|second|)$"
_UNITS = {"hour": 3600 * 10**6, "minute": 60 * 10**6, "second": 10**6}
_UNIX_EDGES = np.outer([1, 1e3, 1e6, 1e9], [1e8, 4e9]).ravel()  # 1973 to 2096, in seconds to nanoseconds


def parse_time_columns(events: EventColumns, time_format: str | None) -> list[np.ndarray]:
    """Return the times, then the tie-breaking keys: the columns that are neither part of the date nor a time of day."""
    roles = [role for role in events if role.startswith("time")]
    units = {role: re.findall(_UNIT_SUFFIX, normalize_name(events.names[role]))[0] for role in roles}
    if len(date := [role for unit in ("year", "month", "day") for role in roles if units[role] == unit]) == 3:
        events[date[0]] = pc.binary_join_element_wise(*(events[role].cast(pa.string()) for role in date), "-")
        roles = [date[0], *(role for role in roles if role not in date)]
    if len(roles) > 1 and not time_format and matches_all(events[roles[0]].cast(pa.string()), r"^(19|20)\d{6}$"):
        time_format = "%Y%m%d"
    keys = [events.parse(roles[0], parse_times, time_format)]
    is_midnight = len(roles) > 1 and keys[0].any() and not (keys[0] % (24 * _UNITS["hour"])).any()
    for role in roles[1:]:
        if is_clock := classify_time_values("", get_text_sample(events[role][:SAMPLE_ROWS])) == "clock":
            events[role] = pc.binary_join_element_wise("1970-01-01", events[role].cast(pa.string()), " ")
        keys.append(events.parse(role, parse_times, None))
        if is_midnight and (is_clock or units[role] in _UNITS):
            keys[0] = keys[0] + (keys.pop() * (1 if is_clock else _UNITS[units[role]])).astype(np.int64)
    return keys


def parse_times(values: pa.ChunkedArray, time_format: str | None) -> np.ndarray:
    """Numbers stay as they are. Dates become Unix microseconds, taken as UTC if they name no zone."""
    reject_values(values, is_blank(values), "the value is missing.")
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return np.asarray(values.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()))
    if time_format is not None:
        # As a number, 01022024 has lost its zero, and would be read as 10 February.
        text = pc.utf8_lpad(pc.utf8_trim_whitespace(values.cast(pa.string())), 8 * (time_format in _YEAR_LAST), "0")
        times = _parse_distinct(text, datetime.strptime, time_format)  # Arrow's would read 31 February as in March
        reject_values(values, times == _UNREADABLE, f"{{}} does not fit the time format {time_format!r}.")
        return times
    if pa.types.is_string(values.type) and not re.match(NUMBER, values[0].as_py().strip()):
        return _parse_dates(pc.utf8_trim_whitespace(values))
    _check_sortable(values, times := parse_numbers(values))
    return times


def _check_sortable(values: pa.ChunkedArray, times: np.ndarray) -> None:
    """Reject numbers whose order is not time order."""
    if times.max() > 25 * max(float(times.min()), 4e9 / 25):
        bands = np.searchsorted(_UNIX_EDGES, times)  # odd for a Unix time; a plain counter fills the even ones too
        counts = np.bincount(bands, minlength=9)
        if counts[rarer := 1 + 2 * np.argsort(counts[1::2])[-2]] > counts[2:7:2].sum():
            reject_values(values, bands == rarer, "{} is in another unit than the other times. Use one unit.")
    narrow = values.type == pa.float32() or (times.dtype == float and len(np.unique(times[:1000])) > 10)
    if narrow and times.max() > 2**24 and (times.astype(np.float32) == times).all() and (times % 60).any():
        raise InvalidValueError(0, f"float32 has rounded times such as {times[0]}. Export them as int64 or float64.")
    if times.min() > 1_010_000 and times.max() < 31_130_000 and (abs(times % 10_000 - 2010) < 40).all():
        remedy = " or ".join(format_option("time_format", pattern) for pattern in _YEAR_LAST)
        raise InvalidValueError(0, f"{values[0].as_py()!r} looks like a date that ends in its year. Pass {remedy}.")


def _parse_dates(values: pa.ChunkedArray) -> IndexArray:
    for iso in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            values[:1].cast(iso)  # a cast that fails still tries every row
            return np.asarray(values.cast(iso).cast(pa.int64()))
    texts = values
    if re.search(_YEAR_AFTER_CLOCK, values[0].as_py()):
        texts = pc.replace_substring_regex(values, _YEAR_AFTER_CLOCK, r" \2\1")
    day, clock, second, zone = pc.extract_regex(texts, _PARTS).flatten()  # even a long log has few days and minutes
    clocks = _parse_distinct(pc.binary_join_element_wise(clock, zone, " "), _parse_clock)
    reject_values(values, clocks == _UNREADABLE, *_NOT_A_TIME)
    zoned = pc.match_substring_regex(zone, r"(?i)[-+z]|utc|gmt").to_numpy()
    reject_values(values, zoned != zoned[0], "some times name a time zone and some do not, as with {}. Use one format.")
    seconds = pc.utf8_lpad(pc.replace_substring(second, ",", "."), 1, "0").cast(pa.float64())
    return _parse_days(day, values) + clocks + np.rint(np.asarray(seconds) * 1e6).astype(np.int64)


def _parse_days(days: pa.ChunkedArray, values: pa.ChunkedArray) -> IndexArray:
    """Try each order of day, month and year on the whole column. Exactly one must fit."""
    interpretations = {first: _parse_distinct(days, _parse_day, first) for first in _DAY_ORDERS}
    best = min(interpretations, key=lambda first: np.count_nonzero(interpretations[first] == _UNREADABLE))
    reject_values(values, interpretations[best] == _UNREADABLE, *_NOT_A_TIME)
    for first, interpretation in interpretations.items():
        if (interpretation != _UNREADABLE).all() and (differs := interpretation != interpretations[best]).any():
            value = values[int(differs.argmax())].as_py()
            formats = [format_option("time_format", _suggest_time_format(value, start)) for start in (best, first)]
            problem = f"{{}} could start with the {best} or the {first}, as could all."
            reject_values(values, differs, problem, f" Pass {' or '.join(formats)}.")
    return interpretations[best]


def _suggest_time_format(value: str, first: str) -> str:
    """Return the strptime format of `value`, if its date starts with the field `first`."""
    order = _DAY_ORDERS[first].replace("y", "Y" if re.search(r"^\D*\d+\D+\d+\D+\d{4}", value) else "y")
    value, half_day = re.subn(r"(?i)[ap]m\b", "%p", re.sub(r"(:\d\d[^-+]*)[-+]\d\d:?\d\d$", r"\1%z", value))
    codes = iter([*order.split(), "%I" if half_day else "%H", "%M", "%S", "%f"])
    return re.sub(r"\d+", lambda _: next(codes, ""), value)


def _parse_distinct(texts: pa.ChunkedArray, parse: Callable[..., datetime], *arguments: str) -> IndexArray:
    """Parse each distinct text once, and stop at the first that does not fit."""
    encoded = texts.dictionary_encode().combine_chunks()
    times = np.full(len(encoded.dictionary), _UNREADABLE)
    with suppress(ValueError, ArithmeticError, re.error):
        for position, text in enumerate(encoded.dictionary.to_pylist()):
            parsed = parse(text[:100], *arguments)
            times[position] = to_unix_microseconds(parsed)
    return times[encoded.indices.to_numpy()]


def _parse_day(text: str, first: str) -> datetime:
    text = re.sub("[_年月日]", " ", text)
    numbers = [int(number) % 100 for number in re.findall(r"\d+", text)]
    first = "year" if re.match(r"(19|20)\d\d", text) else first if len(numbers) == 3 else "day"
    parse = partial(dateutil.parser.parse, text, dayfirst=first == "day", yearfirst=first == "year", ignoretz=True)
    day = parse(default=EPOCH)
    # dateutil fills in missing fields, which a second default reveals, and swaps day and month to make them fit.
    swapped = len(numbers) == 3 and numbers != [int(number) for number in day.strftime(_DAY_ORDERS[first]).split()]
    if swapped or day != parse(default=datetime(2004, 3, 2, tzinfo=UTC)) or re.fullmatch(r"\d{1,7}", text):
        raise ValueError(text)
    return day


def _parse_clock(text: str) -> datetime:
    """dateutil would ignore a zone such as EST, and take UTC+3 as POSIX does, for three hours behind."""
    if not re.fullmatch(r"(?i)[\d:]*\s*([ap]\.?m\.?)?\s*(z|utc|gmt)?([-+]\d\d?(:?\d\d)?)?", text):
        raise ValueError(text)
    return dateutil.parser.parse(re.sub(r"(?i)z|utc|gmt", "", text).strip() or "0:00", default=EPOCH)

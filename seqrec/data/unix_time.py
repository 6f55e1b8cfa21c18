"""Conversion between dates and the Unix times in `Interactions.times`."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from ..errors import SeqrecError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_timestamp(text: str, name: str) -> datetime | float:
    """Parse `text`, the value of the option `name`, as a number or an ISO date."""
    for parse in (int, float, datetime.fromisoformat):
        with suppress(ValueError):
            return parse(text.strip())
    raise SeqrecError(f"{name} must be a date such as 2024-01-31 or 2024-01-31T18:30, or a number, not {text!r}.")


def to_unix_microseconds(time: datetime) -> int:
    """A naive datetime is interpreted as UTC."""
    return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


def detect_unix_resolution(time: float) -> int | None:
    """Return the ticks per second (1 to 10**9) of a Unix time between 1973 and 2286, or None for any other number."""
    return next((unit for unit in (1, 10**3, 10**6, 10**9) if 1e8 < time / unit < 1e10), None)

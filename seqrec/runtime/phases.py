"""Wall-clock time by phase of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_seconds: ContextVar[dict[str, float] | None] = ContextVar("phase_seconds", default=None)


@contextmanager
def record_phases() -> Iterator[dict[str, float]]:
    """Yields the seconds of each `time_phase` inside, by name. A nested call shares the outer one's."""
    seconds = _seconds.get()
    seconds = {} if seconds is None else seconds
    token = _seconds.set(seconds)
    try:
        yield seconds
    finally:
        _seconds.reset(token)


@contextmanager
def time_phase(name: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    if (seconds := _seconds.get()) is not None:
        seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start_time

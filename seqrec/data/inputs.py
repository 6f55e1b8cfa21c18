"""The per-event inputs of a model besides the item, derived from the log's times and event types."""

from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.settings import ModelSettings
from .histories import Histories, IndexArray
from .unix_time import detect_unix_resolution

# The seconds of an event without a time. Its difference to any real time fits in 64 bits.
NO_TIME = -(2**61)
NO_EVENT_TYPE = -1
# A request predicts a target in a new visit, so these fields are true at a history's last event.
_REQUEST_FLAGS = ("next_visit", "next_is_target")


def get_event_type_order(settings: ModelSettings) -> tuple[str, ...]:
    """Return the argument of `Interactions.reorder_event_types` for a model."""
    return tuple(dict.fromkeys([*settings.kinds, *settings.target_kinds]))


def estimate_time_unit(histories: Histories) -> float:
    """Return 0 for Unix times, and otherwise the 5th percentile of the positive gaps."""
    times = histories.fields["times"][histories.get_event_indices()]
    if _detect_resolution(times):
        return 0.0
    gaps = np.diff(times)
    return float(np.quantile(gaps[gaps > 0], 0.05, method="lower")) if (gaps > 0).any() else 1.0


def to_seconds(times: NDArray[Any], time_unit: float) -> IndexArray | None:
    """Return None if `time_unit` is 0, which stands for Unix times, and `times` are not Unix times."""
    unit = time_unit or _detect_resolution(times)
    if not unit:
        return None
    return np.clip(np.floor(times / unit) if time_unit else times // unit, NO_TIME // 4, -NO_TIME // 4).astype(np.int64)


def estimate_median_time(times: NDArray[Any]) -> float:
    """Return the median of about 1,000 evenly spaced `times`, which must not be empty."""
    sample = np.sort(times[:: max(1, len(times) // 1000)])
    return sample[len(sample) // 2].item()


def _detect_resolution(times: NDArray[Any]) -> int | None:
    return detect_unix_resolution(estimate_median_time(times)) if len(times) else None


def add_input_fields(histories: Histories, settings: ModelSettings, names: Collection[str]) -> Histories:
    """Return `histories` with exactly the fields `names`: the log's, and those of `derive_input_fields`."""
    fields = dict(histories.fields)
    if "times" in fields and "seconds" in names and "seconds" not in fields:
        seconds = to_seconds(fields["times"], settings.time_unit)
        fields |= {} if seconds is None else {"seconds": seconds}
    fields = derive_input_fields(np, histories.events, fields, settings, names)
    return histories._replace(fields=fields).select_fields(names)


def derive_input_fields(
    xp: ModuleType, events: Any, fields: Mapping[str, Any], settings: ModelSettings, names: Collection[str]
) -> dict[str, Any]:
    """Add those of these fields that `names` needs and `fields` lacks. `xp` is numpy, or torch for the ONNX export.

    seconds                         NO_TIME
    kinds                           the index in `settings.kinds`, from the index in `get_event_type_order`
    is_target                       the event has a target type, or no type
    next_seconds, next_is_target    those values of the next event
    next_visit                      the next event has another time
    """
    times = fields.get("times")
    event_types = fields.get("kinds")
    derived = {}
    if "seconds" in names:
        derived["seconds"] = fields["seconds"] if "seconds" in fields else xp.full_like(events, NO_TIME)
    if "next_visit" in names:
        derived["next_visit"] = xp.ones_like(events, dtype=xp.bool) if times is None else times != xp.roll(times, -1)
    if "is_target" in names or "next_is_target" in names:
        derived["is_target"] = xp.ones_like(events, dtype=xp.bool)
        if event_types is not None and settings.target_kinds:
            derived["is_target"] = event_types == NO_EVENT_TYPE
            for index in map(get_event_type_order(settings).index, settings.target_kinds):
                derived["is_target"] = derived["is_target"] | (event_types == index)
    derived |= {f"next_{name}": xp.roll(derived[name], -1) for name in list(derived) if f"next_{name}" in names}
    derived |= fields
    if "kinds" in names and event_types is None:
        derived["kinds"] = xp.full_like(events, NO_EVENT_TYPE)
    elif "kinds" in names and event_types is not None:
        derived["kinds"] = xp.where(event_types < len(settings.kinds), event_types, NO_EVENT_TYPE)
    return derived


def set_request_flags(fields: Mapping[str, Any], last_events: Any) -> None:
    for name in fields.keys() & _REQUEST_FLAGS:
        fields[name][last_events] = True


def get_source_fields(names: Collection[str]) -> set[str]:
    """Return the log's fields from which `names` are derived."""
    sources = {"seconds": "times", "next_seconds": "times", "next_visit": "times", "next_is_target": "kinds"}
    return {sources.get(name, name) for name in names}

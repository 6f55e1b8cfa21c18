"""Read a log of interactions, or a file of item titles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import SeqrecError
from ..filters import apply_filters, filter_log
from ..histories import compute_offsets
from ..interactions import Interactions
from .cells import find_id_characters, unpack_cells
from .columns import ROW_ORDER, NoColumnsError, count_matching_roles
from .events import EventColumns
from .ordering import argsort_stable, order_oldest_first
from .tables import LogSource, TableSource, format_option, wrap_read_errors
from .times import parse_time_columns
from .typed import to_column
from .values import find_missing_users, parse_event_types, parse_ids, parse_numbers

_FORMATS = ("csv", "jsonl", "parquet", "pairs", "histories")
_MISSING_USERS = ("error", "drop", "keep")


def read_interactions(
    source: LogSource,
    *,
    user_column: str | int | None = None,
    item_column: str | int | None = None,
    time_column: str | int | Sequence[str | int] | None = None,
    rating_column: str | int | None = None,
    kind_column: str | int | None = None,
    time_format: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    missing_users: str = "error",
    min_rating: float | None = None,
    k_core: int | None = None,
    collapse_repeats: bool = False,
    _trained: Mapping[str, Any] | None = None,  # set by `read_as_trained`
) -> Interactions:
    """Read an interaction log, and sort each user's events by time. docs/data.md describes the supported layouts.

    A column is specified by name, with dots if it is nested, or by its number from 1 if there is no header.

    Args:
        source: A file, directory or glob, a list of them, a data set's name, a data frame, an Arrow table,
            `{column: values}`, `{user id: [item ids]}`, or an `Interactions`.
        user_column: The column of user or session ids. Default: detected by name.
        item_column: The column of item ids. Default: detected by name.
        time_column: One or more time columns, coarsest first, or "none" for row order. Default: detected.
        rating_column: The column that `min_rating` applies to. Default: detected by name.
        kind_column: The column of event types, such as view or purchase. Default: no event types.
        time_format: The `strptime` format of the first time column. Default: detected.
        format: "csv", "jsonl", "parquet", "pairs" or "histories". Default: detected from the content.
        encoding: The Python codec of text files. Default: detected.
        missing_users: "error" (default), "drop" to skip rows without a user, or "keep" to read NA or NULL as an id.
        min_rating: Keep the events with at least this rating. Applied first. Default: keep all.
        k_core: Iteratively drop the users and items with fewer events than this. Applied last. Default: keep all.
        collapse_repeats: Keep only the first of a user's consecutive events on one item. Default: False.

    Returns:
        The log. Its `notes` report how the source was interpreted and what the filters removed.

    Raises:
        SeqrecError: The source or an option is invalid or ambiguous. The message names the file and the line.
    """
    if k_core is not None and (not isinstance(k_core, Integral) or int(k_core) < 1):
        raise SeqrecError(f"{format_option('k_core')} must be a positive integer, not {k_core!r}.")
    format = format and str(format).lower()
    missing_users = str(missing_users).lower()
    for name, value, choices in (("format", format, _FORMATS), ("missing_users", missing_users, _MISSING_USERS)):
        if value and value not in choices:
            raise SeqrecError(f"{format_option(name)} must be one of {', '.join(choices)}, not {value!r}.")
    if isinstance(time_column, list | tuple):
        time_column = ",".join(str(name).replace(",", " ") for name in time_column)
    named = {"user": user_column, "item": item_column, "time": time_column, "rating": rating_column}
    requested = {role: None if name is None else str(name) for role, name in named.items()}
    if min_rating is None and rating_column is None:
        del requested["rating"]
    if kind_column is not None:
        requested["kind"] = str(kind_column)
    reading: dict[str, Any] = {} if min_rating is None else {"min_rating": float(min_rating)}
    with wrap_read_errors(f"the {type(source).__name__}"):
        # {"user_id": [...], "item_id": [...]} is a table, not the histories of two users.
        keys = [str(key) for key in islice(source, 50)] if isinstance(source, Mapping) else []
        if count_matching_roles(keys, {role: requested[role] for role in ("user", "item")}) == 2:
            source = pa.table({str(name): to_column(values) for name, values in source.items()})
        if not isinstance(source, Interactions | Mapping):
            events = EventColumns(source, requested, format, encoding)
            reading |= {f"{role}_column": name for role, name in requested.items() if name is not None}
            reading |= {} if missing_users == "error" else {"missing_users": missing_users}
            if unpack_cells(events, format, item_column is not None, _trained or {}):
                reading["split_cells"] = True
            if "time" not in events and requested["time"] != ROW_ORDER and not events.is_time_ordered:
                events.notes.append("There is no time column: the order of the rows is taken as time order.")
            log = _build_log(events, missing_users, time_format, min_rating)
        elif min_rating is not None or kind_column is not None:
            name, role = ("kind_column", "kind") if min_rating is None else ("min_rating", "rating")
            raise NoColumnsError(f"{format_option(name)} needs a {role} column, and histories have none.", role)
        else:
            log = source if isinstance(source, Interactions) else Interactions.from_histories(source)
    reading |= {} if log is source else {"id_characters": find_id_characters(log.item_ids)}
    reading |= {"collapse_repeats": True} if collapse_repeats else {}
    return apply_filters(replace(log, reading={**log.reading, **reading}) if reading else log, collapse_repeats, k_core)


def read_titles(
    path: TableSource, *, item_column: str | None = None, title_column: str | None = None, encoding: str | None = None
) -> dict[str, str]:
    """Read item titles from a file such as MovieLens's `movies.csv` or `movies.dat`.

    Args:
        path: The item file. Without a header, its first two columns are the id and the title.
        item_column: The column of item ids. Default: detected by name.
        title_column: The column of titles. Default: detected by name.
        encoding: The file's Python codec. Default: detected.

    Returns:
        `{item id as text: title}`, for the items that have a title.

    Raises:
        SeqrecError: The file is unreadable or empty, or a column is missing or ambiguous.
    """
    with wrap_read_errors(path):
        events = EventColumns(path, {"item": item_column, "title": title_column}, None, encoding)
        ids, rows = events.parse("item", parse_ids, [], False, False)
        items, titles = (values.cast(pa.string()).to_pylist() for values in (ids.take(rows), events["title"]))
    return {item: title for item, title in zip(items, titles, strict=True) if title}


def _build_log(events: EventColumns, policy: str, time_format: str | None, min_rating: float | None) -> Interactions:
    """Parse the columns, and sort the events by user and time. `policy` is `missing_users`."""
    if (missing := events.parse("user", find_missing_users, policy, keep=True)).all():
        raise SeqrecError(f"No row has both a user and an item. Pass another {format_option('user_column')}.")
    if missing.any():
        events.notes.append(f"Dropped {missing.sum():,} of {len(missing):,} events, which have no user.")
        events.update({role: values.filter(~missing) for role, values in events.items()})
    if time_format is not None and "time" not in events:
        raise SeqrecError(f"There is no time column for the time format. Name it with {format_option('time_column')}.")
    keys = parse_time_columns(events, time_format) if "time" in events else []
    is_multi_file = len(events.origins) > 1
    user_ids, users = events.parse("user", parse_ids, events.notes, "user" in events.text_roles, is_multi_file)
    item_ids, items = events.parse("item", parse_ids, events.notes, "item" in events.text_roles, is_multi_file)
    keep = None if min_rating is None else events.parse("rating", parse_numbers) >= min_rating
    kind_names, kinds = events.parse("kind", parse_event_types) if "kind" in events else ((), None)
    order = order_oldest_first(events, users, keys[0]) if keys else np.arange(len(users))
    events.clear()
    pa.default_memory_pool().release_unused()
    for key in reversed([users, *keys]):
        order = order[argsort_stable(key[order])]
    times = keys[0][order] if keys else None
    offsets = compute_offsets(np.bincount(users))
    log = Interactions(user_ids, item_ids, items[order], offsets, times, tuple(dict.fromkeys(events.notes)))
    log = replace(log, is_source_reversed=events.is_reversed)
    log = log if kinds is None else replace(log, kinds=kinds[order], kind_names=kind_names)
    return log if keep is None else filter_log(log, keep[order], f"The minimum rating of {min_rating:g}")

"""Expand histories that are stored in single cells to one event per row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import SeqrecError
from ..interactions import factorize_ids
from .columns import LIST_NAMES, normalize_name
from .events import EventColumns
from .tables import contains, format_option, get_list_lengths, is_list, matches_all, reject_values

SEPARATORS = ",;| "
_QUOTED_LIST = r"""(?s)^\[+(['"].*['"])?\]+$"""


def find_id_characters(ids: pa.Array) -> str:
    """Return the characters of the list syntax that occur in `ids`."""
    return "".join(x for x in SEPARATORS + "[" if ids.type == pa.string() and contains(ids, x))


def get_separators(trained: Mapping[str, Any]) -> str:
    """Return the `SEPARATORS` that no item id of a training log contains. `trained` is that log's `reading`."""
    return "".join(x for x in SEPARATORS if x not in trained.get("id_characters", ""))


def unpack_cells(events: EventColumns, format: str | None, is_item_named: bool, trained: Mapping[str, Any]) -> bool:
    """Expand `events` in place. Return whether the item column held lists as strings."""
    has_list_name = normalize_name(name := events.names["item"]) in LIST_NAMES.split()
    is_text = events["item"].type == pa.string() and not events.is_time_ordered and format not in ("csv", "pairs")
    separators = SEPARATORS if format == "histories" else get_separators(trained)
    is_known_list = format == "histories" or trained.get("split_cells")
    is_split = False
    if "earlier item" in events:
        _prepend_earlier_events(events)
    elif is_text and (is_known_list or _has_list_cells(events, has_list_name or "_seq" in name, trained)):
        is_split = True
        events["item"] = split_cells(events["item"], separators)
        lengths = get_list_lengths(events["item"])
        for role in events.keys() & {"time", "rating", "kind"}:
            if events[role].type == pa.string() and get_list_lengths(lists := split_cells(events[role])) == lengths:
                events[role] = lists
    if has_list_name and not is_item_named and not trained.get("split_cells") and not is_list(events["item"].type):
        raise SeqrecError(f"{name!r} holds no lists. Specify the item column with {format_option('item_column')}.")
    while is_list(events["item"].type):
        rows = pc.list_parent_indices(events["item"])
        lengths = get_list_lengths(events["item"])
        for role, values in events.items():
            if is_list(values.type):
                unequal = pc.not_equal(get_list_lengths(values), lengths)
                events.parse(role, reject_values, unequal, "{} is not as long as the row's list of items.", keep=True)
            events[role] = pc.list_flatten(values) if is_list(values.type) else values.take(rows)
        events.notes.append(f"{name!r} is read as {len(lengths):,} lists, with {len(rows):,} entries in all.")
    return is_split


def _has_list_cells(events: EventColumns, has_list_name: bool, trained: Mapping[str, Any]) -> bool:
    """Ids may contain spaces, so cells count as lists only with brackets, or with two of three other indicators."""
    cells = events["item"][:10_000]
    lengths = pc.unique(get_list_lengths(lists := split_cells(cells, get_separators(trained)))).to_numpy()
    bracketed = matches_all(cells, _QUOTED_LIST if "[" in trained.get("id_characters", "") else r"^\[.*\]$")
    if bracketed or lengths.max() < (2 if has_list_name else 3):
        return bracketed
    has_digits = matches_all(pc.list_flatten(lists), r"\d")
    has_unique_users = len(events["user"].unique()) == len(events["user"])
    return has_list_name + has_digits + (has_unique_users or (has_digits and len(lengths) > 3)) > 1


def _prepend_earlier_events(events: EventColumns) -> None:
    """RecBole may have one row per target item, so only the list in a user's first row adds events."""
    users = factorize_ids(events["user"].cast(pa.string()).fill_null(""))[1]
    order = np.argsort(users, kind="stable")
    previous = np.empty_like(users)
    previous[order] = np.where(np.diff(users[order], prepend=-1) == 0, np.roll(order, 1), -1)
    for role in [role for role in events if f"earlier {role}" in events]:
        current = events[role].cast(pa.string())
        lists = split_cells(events.pop(f"earlier {role}"))
        earlier = pc.binary_join(lists.cast(pa.list_(pa.string())), "\n")
        last = pc.replace_substring_regex(earlier, "(?s).*\n", "")
        mismatches = pc.not_equal(last, current.take(pa.array(previous, mask=previous < 0)))
        problem = "the list beside {} does not continue the user's previous row. To ignore the lists, pass "
        problem += format_option("item_column", events.names["item"])
        events.parse(role, reject_values, mismatches, problem, keep=True)
        prefix = pc.if_else(previous < 0, earlier, None)
        events[role] = pc.split_pattern(pc.binary_join_element_wise(prefix, current, "\n", null_handling="skip"), "\n")


def split_cells(cells: pa.ChunkedArray, separators: str = SEPARATORS) -> pa.ChunkedArray:
    """Split `1 2`, `1,2`, `1|2` or `['a', 'b']` at the first of `separators` that occurs. An empty cell is null."""
    if is_list(cells.type):
        return cells
    if matches_all(cells := cells.cast(pa.string()), _QUOTED_LIST):  # a quoted entry may contain separators
        cells = pc.replace_substring_regex(cells, r"""^\[+['"]?|['"]?\]+$""", "")
        pattern = r"""['"][\],\s\[]+['"]"""
    else:
        cells = pc.utf8_trim(cells, "[]'\" ")
        separator = next((x for x in separators if contains(cells, x)), separators[-1:] or "\t")
        pattern = rf"""['"]?\s*[{separator}]\s*['"]?""".replace(" ", r"\s")
    return pc.split_pattern_regex(pc.if_else(pc.equal(cells, ""), None, cells), pattern)

"""Reads and filters the logs of docs/accuracy.md."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from seqrec import Interactions, read_interactions
from seqrec.data.filters import filter_log

# The papers' datasets, which get the leave-one-out split even if the file has times.
PAPER_DATASETS = ("ml1m", "beauty", "games", "beauty_timed", "ml1m_timed", "books", "books_subset", "ml20m")
_READ_OPTIONS: dict[str, dict[str, Any]] = {
    "retail": {"missing_users": "drop"},
    "diginetica": {"user_column": "session_id", "time_column": "timeframe"},
    "trivago": {"user_column": "session_id", "item_column": "reference", "kind_column": "action_type"},
    "globo": {"user_column": "user_id"},
    "ml100k": {},
}
VISIT_DATASETS = tuple(_READ_OPTIONS)


def read_dataset(name: str, path: str) -> Interactions:
    if name in ("books", "books_subset"):
        # The times only order the events.
        log = replace(read_interactions(path, user_column="1", item_column="2", time_column="4"), times=None)
        return log if name == "books" else _select_subset(log)
    source: Any = path
    if name == "trivago":
        # The other actions refer to a destination, a filter or a sort order.
        actions = pq.read_table(path)
        source = actions.filter(pc.match_substring(actions["action_type"], "item"))
        source = source.filter(pc.utf8_is_digit(source["reference"]))
    return read_interactions(source, **_READ_OPTIONS.get(name, {}))


def _select_subset(log: Interactions) -> Interactions:
    """Keep a fifth of the users, and their events on the 60,000 items that are most popular among them."""
    is_kept = np.repeat(log.user_hashes % 5 == 0, log.lengths)
    top_items = np.argsort(-np.bincount(log.items[is_kept]), kind="stable")[:60_000]
    return select_events(log, is_kept & np.isin(log.items, top_items))


def select_events(log: Interactions, event_mask: np.ndarray) -> Interactions:
    """Return the log as if the events outside `event_mask` had never been recorded."""
    return replace(filter_log(log, event_mask, "The event mask"), unfiltered=None, notes=())

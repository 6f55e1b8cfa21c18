"""Detection of newest-first files, and a fast stable sort."""

from itertools import pairwise

import numpy as np

from ..histories import IndexArray
from .events import EventColumns


def order_oldest_first(events: EventColumns, users: IndexArray, times: np.ndarray) -> np.ndarray:
    """Return the row indices in source order, with each newest-first file reversed."""
    order = np.arange(len(users), dtype=np.uint32)
    lines = events.parse("line", np.asarray)
    for start, end in pairwise(np.searchsorted(lines, np.array(events.starts, lines.dtype))):
        before = slice(start, max(end - 1, start))
        after = slice(start + 1, end)
        rises = times[after] > times[before]
        falls = times[after] < times[before]
        within = users[after] == users[before]
        if 2 * within.sum() >= len(within) and ((rises | falls) & within).any():  # listed user by user
            rises &= within
            falls &= within
        if falls.any() and falls.sum() >= 19 * rises.sum():
            timed_cells = (falls & (lines[after] == lines[before])).any()  # if not, a cell's items keep their order
            order[start:end] = start + argsort_stable(-(order if timed_cells else lines)[start:end].astype(np.int64))
            events.notes.append("The rows run from new to old, so events with equal times are read from the bottom up.")
            events.is_reversed = True
    return order


def argsort_stable(key: np.ndarray) -> IndexArray:
    """A stable argsort that overwrites `key`. Integers sort several times faster with the index in the low bits."""
    bits = len(key).bit_length()
    if key.dtype != np.int64 or (int(key.max()) - int(key.min())) >> (63 - bits):
        return np.argsort(key, kind="stable")
    key -= key.min()
    key <<= bits
    key |= np.arange(len(key), dtype=np.uint32)
    key.sort()
    return np.bitwise_and(key, (1 << bits) - 1, out=key)

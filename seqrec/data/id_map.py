"""The mapping from external ids to indices."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .hashing import hash_ids
from .histories import Histories, IndexArray


class IdMap:
    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint64], IndexArray]:
        hashes = hash_ids(self.ids)
        order = np.argsort(hashes)
        return hashes[order], order

    def to_indices(self, ids: pa.Array) -> IndexArray:
        """Return each id's index, or -1. Ids are compared as text, so 7 matches "7" but not "007".

        An integer without an exact match also matches its floating-point spelling, and the reverse: 7 and "7.0".
        """
        indices = self._find_exact(ids)
        missing = np.flatnonzero(indices < 0)
        if len(missing) and not (pa.types.is_integer(ids.type) and pa.types.is_integer(self.ids.type)):
            text = ids.take(missing).cast(pa.string())
            stripped = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
            indices[missing] = self._find_exact(pc.if_else(pc.equal(stripped, text), _to_float_text(text), stripped))
        return indices

    def _find_exact(self, ids: pa.Array) -> IndexArray:
        hashes, order = self._index
        indices = order[np.minimum(np.searchsorted(hashes, hash_ids(ids)), len(order) - 1)]
        is_equal = pc.equal(self.ids.take(indices).cast(pa.string()), ids.cast(pa.string()))
        return np.where(is_equal.to_numpy(zero_copy_only=False), indices, -1)

    def extend(self, ids: pa.Array) -> "IdMap":
        """Return a map with the unknown ones of the distinct `ids` appended. The id type is kept if they fit it."""

        new = ids.filter(self.to_indices(ids) < 0).cast(pa.string())
        if len(new) == 0:
            return self
        if pc.all(pc.ends_with(self.ids.cast(pa.string()), ".0")).as_py():  # keep one spelling
            new = _to_float_text(new)
        with suppress(pa.ArrowInvalid):
            if new.cast(self.ids.type).cast(pa.string()).equals(new):
                return IdMap(pa.concat_arrays([self.ids, new.cast(self.ids.type)]))
        return IdMap(pa.concat_arrays([self.ids.cast(pa.string()), new]))


def _to_float_text(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids.cast(pa.string()), r"^(-?\d+)$", r"\1.0")


def map_known_items(histories: Histories, rows: IndexArray) -> Histories:
    """Replace each item `i` with `rows[i]`, and drop the events where that is -1."""
    events = rows[histories.events]
    return histories._replace(events=events).filter_events(events >= 0)

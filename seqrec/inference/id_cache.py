"""Resolves the item ids of a request. A repeated long list is compared with a cached copy instead of looked up."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..data.id_lists import to_id_list
from ..data.id_map import IdMap

# From this length a list is cached, and a mask over the catalogue is cheaper than item indices.
MIN_LONG_LIST = 2_000
_CACHE_SIZE = 16


class ItemSet:
    def __init__(self, ids: pa.Array, item_map: IdMap, device: torch.device) -> None:
        indices = item_map.to_indices(ids)
        self.ids = ids
        self.indices = indices[indices >= 0]
        self._item_count = len(item_map)
        self._device = device

    @cached_property
    def mask(self) -> Tensor:
        mask = np.zeros(self._item_count, bool)
        mask[self.indices] = True
        return torch.from_numpy(mask).to(self._device)


class IdCache:
    def __init__(self, item_map: IdMap, device: torch.device) -> None:
        self.item_map = item_map
        self.device = device
        self._entries = deque[tuple[Callable[[Any], bool], ItemSet]](maxlen=_CACHE_SIZE)

    def resolve_ids(self, ids: Any, argument_name: str) -> ItemSet:
        unwrapped = _unwrap_column(ids)
        for matches, item_set in tuple(self._entries):
            if matches(unwrapped):
                return item_set
        item_set = ItemSet(to_id_list(ids, argument_name), self.item_map, self.device)
        if len(item_set.ids) >= MIN_LONG_LIST and (matcher := _make_matcher(unwrapped)):
            self._entries.appendleft((matcher, item_set))
        return item_set


def _unwrap_column(ids: Any) -> Any:
    """Return the array inside a pandas or Polars column."""
    if isinstance(getattr(ids, "values", None), np.ndarray):
        return ids.values
    is_column = hasattr(ids, "__arrow_c_stream__") and len(getattr(ids, "shape", [0])) == 1
    return pa.chunked_array(ids) if is_column or isinstance(ids, pa.Array) else ids


def _make_matcher(ids: Any) -> Callable[[Any], bool] | None:
    """Return an equality test that holds a copy of `ids`, since the caller may mutate them between requests."""
    if isinstance(ids, tuple | frozenset | range):
        return lambda other: other is ids or (type(other) is type(ids) and other == ids)
    if isinstance(ids, list | set):
        # Lists compare by identity first, which is many times faster than a set's lookups.
        values = list(ids)
        return lambda other: (
            isinstance(other, list | set)
            and len(other) == len(values)
            and values == (other if isinstance(other, list) else list(other))
        )
    if isinstance(ids, np.ndarray) and ids.dtype.kind != "T":
        # The copy keeps an object array's elements alive, so equal addresses mean equal ids.
        copy = ids.copy()
        return lambda other: (
            isinstance(other, np.ndarray)
            and (other.dtype, other.shape) == (copy.dtype, copy.shape)
            and other.tobytes() == copy.tobytes()
        )
    if isinstance(ids, pa.ChunkedArray):
        column = pa.chunked_array([pa.concat_arrays(ids.chunks)])
        return lambda other: isinstance(other, pa.ChunkedArray) and other.equals(column)
    return None

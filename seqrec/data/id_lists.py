"""Validation of the item ids in a request."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import SeqrecError
from .interactions import to_id_array


def to_id_list(ids: Any, name: str) -> pa.Array:
    """Convert the argument `name`, one id or a one-dimensional collection of ids, to an array in the same order."""
    if isinstance(ids, str | Integral):
        ids = [ids]
    # Iterating over a table or a dict would yield its columns or keys.
    if len(getattr(ids, "shape", [0])) != 1 or isinstance(ids, Mapping | bytes) or not isinstance(ids, Iterable):
        hint = " Pass the one column that holds them." if hasattr(ids, "columns") else ""
        raise SeqrecError(f"{name} must be an item id or a list of them, not {type(ids).__name__}.{hint}")
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = ids.to_numpy(zero_copy_only=False)
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
        return pa.array(ids)
    return to_id_array(ids.tolist() if hasattr(ids, "tolist") else list(ids), "item")

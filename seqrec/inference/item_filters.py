"""The `allow` and `exclude` arguments of a request, for all users or by user."""

from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..data.histories import Histories, IndexArray, compute_offsets
from ..data.id_lists import to_id_list
from ..data.id_map import IdMap
from ..data.interactions import to_id_array
from ..data.reading.columns import count_matching_roles
from ..errors import SeqrecError
from .id_cache import MIN_LONG_LIST, IdCache


class ItemFilter(NamedTuple):
    """Each user's items: a mask over the catalogue, which users may share, or a short list."""

    masks: list[Tensor]
    mask_indices: IndexArray  # [users], -1 for no mask
    lists: Histories | None = None
    has_list: np.ndarray | None = None  # [users] bool. A list may be empty

    @classmethod
    def from_argument(cls, value: Any, name: str, user_ids: pa.Array, cache: IdCache) -> "ItemFilter":
        mask_indices = np.full(len(user_ids), -1)
        if value is None:
            return cls([], mask_indices)
        if not isinstance(value, Mapping):
            return cls([resolve_mask(value, name, cache)], mask_indices + 1)
        if count_matching_roles([key for key in islice(value, 50) if isinstance(key, str)], {"item": None}):
            raise SeqrecError(f"{name} must be item ids or {{user id: item ids}}, not a table. Pass the one column.")
        masks: list[Tensor] = []
        mask_index_by_identity: dict[int, int] = {}
        short_lists: dict[int, Any] = {}
        for user, ids in iter_user_values(value, name, user_ids):
            if not isinstance(ids, Sized) or isinstance(ids, str) or len(ids) < MIN_LONG_LIST:
                short_lists[user] = ids
                continue
            mask_indices[user] = mask_index_by_identity.setdefault(id(ids), len(masks))
            if mask_indices[user] == len(masks):
                masks.append(cache.resolve_ids(ids, name).mask)
        if not short_lists:
            return cls(masks, mask_indices)
        ids, list_lengths = concatenate_id_lists(list(short_lists.values()), name)
        starts, lengths = np.zeros((2, len(user_ids)), np.int64)
        starts[list(short_lists)] = compute_offsets(list_lengths)[:-1]
        lengths[list(short_lists)] = list_lengths
        items = cache.item_map.to_indices(ids)
        lists = Histories(items, starts, lengths).filter_events(items >= 0)
        return cls(masks, mask_indices, lists, np.isin(np.arange(len(user_ids)), list(short_lists)))


def resolve_mask(ids: Any, name: str, cache: IdCache) -> Tensor:
    """An `allow` without any known id is an error. An `exclude` may list new items only."""
    item_set = cache.resolve_ids(ids, name)
    if name == "allow" and len(item_set.ids) and not len(item_set.indices):
        raise SeqrecError(
            f"The model has none of the {len(item_set.ids):,} ids in allow, such as {item_set.ids[0].as_py()!r}. "
            f"Its ids look like {cache.item_map.ids[0].as_py()!r}."
        )
    return item_set.mask


def concatenate_id_lists(lists: list[Any], name: str) -> tuple[pa.Array, list[int]]:
    """Return the concatenated item ids, and each list's length."""
    arrays = [to_id_list(ids, name) for ids in lists]
    non_empty = [array for array in arrays if len(array)] or [pa.array([], pa.string())]
    if len({array.type for array in non_empty}) > 1:
        non_empty = [array.cast(pa.string()) for array in non_empty]
    return pa.concat_arrays(non_empty), [len(array) for array in arrays]


def iter_user_values(by_user: Mapping[Any, Any], name: str, user_ids: pa.Array) -> Iterator[tuple[int, Any]]:
    """Yield the index in `user_ids` and the value of each user in the argument `name`. Other users are skipped."""
    if not len(by_user) or not len(user_ids):
        return
    users = IdMap(user_ids).to_indices(to_id_array(list(by_user), "user"))
    counts = np.bincount(users[users >= 0], minlength=1)
    if counts.max() > 1:
        raise SeqrecError(f"{name} names one user twice, in two spellings: {user_ids[counts.argmax()].as_py()!r}.")
    values = list(by_user.values())
    yield from ((int(users[index]), values[index]) for index in np.flatnonzero(users >= 0))

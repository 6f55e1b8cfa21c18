"""Validates requests, and returns their results as tables in the user's ids."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from ..config.settings import Settings
from ..data.filters import select_users
from ..data.histories import compute_offsets, compute_ordinals, compute_owner_indices, is_in_sorted
from ..data.id_lists import to_id_list
from ..data.id_map import IdMap
from ..data.interactions import Interactions, Unfiltered, factorize_ids, to_id_array
from ..data.reading import read_pairs
from ..data.reading.columns import count_matching_roles
from ..errors import SeqrecError
from .item_filters import ItemFilter, concatenate_id_lists, resolve_mask
from .predictor import Predictor, RankedLists, Request

# The values of the `source` column. The first two are indexed by whether the user has a known event.
_SOURCES = pa.array(["popular", "model", "seen", "unknown"])
_SEEN = 2
_UNKNOWN = 3


def recommend_items(
    predictor: Predictor, log: Interactions, k: int, allow: Any, exclude: Any, remove_seen: bool | None, at: Any
) -> pa.Table:
    remove_seen = validate_remove_seen(remove_seen, predictor.bundle.settings)
    k = validate_k(k, predictor.item_count)
    request = predictor.make_request(log, at)
    allow = ItemFilter.from_argument(allow, "allow", log.user_ids, predictor.id_cache)
    exclude = ItemFilter.from_argument(exclude, "exclude", log.user_ids, predictor.id_cache)
    ranked = predictor.find_top_k(request, k, allow, exclude, remove_seen)
    sources = request.histories.lengths[ranked.owners] > 0
    return _make_table(log, request, ranked, predictor.bundle.item_map.ids, sources)


def rank_candidates(predictor: Predictor, log: Interactions, candidates: Any, at: Any) -> pa.Table:
    pairs = _read_candidates(candidates, predictor.bundle.reading)
    item_map = predictor.bundle.item_map
    items = item_map.to_indices(pairs.item_ids)
    if pairs.num_items and items.max() < 0:
        examples = f"such as {pairs.item_ids[0].as_py()!r}. Its ids look like {item_map.ids[0].as_py()!r}"
        raise SeqrecError(f"The model has none of the {pairs.num_items:,} candidates, {examples}.")
    log = _reindex_users(log, pairs.user_ids)
    request = predictor.make_request(log, at)
    keys = np.unique(compute_owner_indices(pairs.offsets) * pairs.num_items + pairs.items)
    users, candidate_indices = np.divmod(keys, pairs.num_items or 1)
    items = items[candidate_indices]
    sources = np.where(items < 0, _UNKNOWN, request.histories.lengths[users] > 0)
    if predictor.bundle.settings.skip_seen:
        seen_keys = request.seen.compute_item_keys(len(item_map))
        sources[(items >= 0) & is_in_sorted(users * len(item_map) + items, seen_keys)] = _SEEN
    scores = np.full(len(items), -np.inf, np.float32)
    is_scored = sources < _SEEN
    scores[is_scored] = predictor.score_pairs(request, users[is_scored], items[is_scored])
    order = np.lexsort((items, -scores, sources, users))
    ranked = RankedLists(users, candidate_indices, scores).take(order)
    return _make_table(log, request, ranked, pairs.item_ids, sources[order])


def find_similar_items(predictor: Predictor, items: Any, k: int, allow: Any) -> pa.Table:
    item_map = predictor.bundle.item_map
    ids = to_id_list(items, "items")
    queries = item_map.to_indices(ids)
    if len(ids) and queries.max() < 0:
        others = ", nor any of the others" if len(ids) > 1 else ""
        raise SeqrecError(f"The model has no item {ids[0].as_py()!r}{others}.")
    queries = queries[queries >= 0]
    mask = None if allow is None else resolve_mask(allow, "allow", predictor.id_cache)
    ranked = predictor.find_nearest_items(queries, validate_k(k, predictor.item_count), mask)
    return pa.table({"query_id": item_map.ids.take(queries[ranked.owners])} | _make_columns(ranked, item_map.ids))


def make_user_vector_table(predictor: Predictor, log: Interactions, at: Any) -> pa.Table:
    histories = predictor.make_request(log, at).histories
    users = np.flatnonzero(histories.lengths)
    vectors = predictor.encode_users(histories.take(users))
    return pa.table({"user_id": log.user_ids.take(users), "vector": _to_vector_column(vectors)})


def make_item_vector_table(predictor: Predictor) -> pa.Table:
    vectors = predictor.scorer.get_item_vectors().detach().float().cpu().numpy()
    return pa.table({"item_id": predictor.bundle.item_map.ids, "vector": _to_vector_column(vectors)})


def _to_vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def validate_k(k: int, item_count: int) -> int:
    if not isinstance(k, Integral) or isinstance(k, bool) or k < 1:
        raise SeqrecError(f"k must be a whole number of at least 1, not {k!r}.")
    return min(int(k), item_count)


def validate_remove_seen(remove_seen: bool | None, settings: Settings) -> bool:
    """Return a call's override of the model's setting, or the setting for None."""
    if remove_seen is None:
        return settings.remove_seen
    if not isinstance(remove_seen, bool | np.bool_):
        raise SeqrecError(f"remove_seen must be True, False or None, not {remove_seen!r}.")
    if settings.skip_seen and not remove_seen:
        raise SeqrecError(
            f"remove_seen={remove_seen} cannot be used: this model has skip_seen, so it never learned to score seen "
            "items. Train one with remove_seen off."
        )
    return remove_seen


def _read_candidates(candidates: Any, reading: Mapping[str, Any]) -> Interactions:
    if isinstance(candidates, list | tuple | set) and not all(isinstance(path, str) for path in candidates):
        raise SeqrecError(
            "candidates must be {user id: item ids}, or a table with a user and an item in each row, not a "
            f"{type(candidates).__name__} of ids."
        )
    columns = {role: reading.get(f"{role}_column") for role in ("user", "item")}
    if not isinstance(candidates, Mapping) or count_matching_roles([*map(str, islice(candidates, 50))], columns) == 2:
        return read_pairs(candidates, reading)
    user_ids, users = factorize_ids(to_id_array(list(candidates), "user"))
    if len(user_ids) < len(users):
        duplicate = user_ids[np.bincount(users).argmax()].as_py()
        raise SeqrecError(f"candidates names one user twice, as a number and as text: {duplicate!r}.")
    lists = list(candidates.values())
    ids, lengths = concatenate_id_lists([lists[index] for index in np.argsort(users)], "candidates")
    return Interactions(user_ids, *factorize_ids(ids), compute_offsets(lengths))


def _reindex_users(log: Interactions, user_ids: pa.Array) -> Interactions:
    """Return the histories of `user_ids`. A user who is not in `log` gets an empty one."""
    users = IdMap(log.user_ids).to_indices(user_ids) if log.num_users else np.full(len(user_ids), -1)
    return replace(select_users(_append_empty_user(log), np.where(users < 0, log.num_users, users)), user_ids=user_ids)


def _append_empty_user(log: Interactions) -> Interactions:
    unfiltered = None
    if log.unfiltered:
        source, users, events = log.unfiltered
        unfiltered = Unfiltered(_append_empty_user(source), np.append(users, source.num_users), events)
    user_ids = pa.concat_arrays([log.user_ids, pa.nulls(1, log.user_ids.type)])
    return replace(log, user_ids=user_ids, offsets=np.append(log.offsets, log.num_events), unfiltered=unfiltered)


def _make_columns(ranked: RankedLists, item_ids: pa.Array) -> dict[str, Any]:
    return {"item_id": item_ids.take(ranked.items), "score": ranked.scores, "rank": compute_ordinals(ranked.owners) + 1}


def _make_table(
    log: Interactions, request: Request, ranked: RankedLists, item_ids: pa.Array, sources: np.ndarray
) -> pa.Table:
    columns = {"user_id": log.user_ids.take(ranked.owners)} | _make_columns(ranked, item_ids)
    columns["source"] = _SOURCES.take(sources.astype(np.int8))
    columns["unknown_items"] = (log.lengths - request.histories.lengths)[ranked.owners]
    return pa.table(columns)

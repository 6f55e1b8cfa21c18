"""Top-k lists and candidate scores of a trained model, in item indices."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..data.histories import (
    Histories,
    IndexArray,
    compute_offsets,
    compute_ordinals,
    compute_owner_indices,
    is_in_sorted,
)
from ..data.id_map import map_known_items
from ..data.inputs import NO_TIME, to_seconds
from ..data.interactions import Interactions
from ..data.seen import get_unfiltered_histories
from ..errors import SeqrecError
from ..kernels import top_k_items
from ..storage.bundle import ModelBundle
from .id_cache import IdCache
from .item_filters import ItemFilter
from .request_time import parse_request_times
from .scorer import Scorer, Scores, compute_fallback_scores, group_by_length


class RankedLists(NamedTuple):
    """Concatenated lists, each in descending order of score."""

    owners: IndexArray  # ascending: the list of each entry
    items: IndexArray
    scores: NDArray[np.float32]

    @classmethod
    def from_top_k(cls, owners: IndexArray, top: tuple[Tensor, Tensor]) -> "RankedLists":
        scores, items = (tensor.cpu().numpy() for tensor in top)
        is_valid = items >= 0
        return cls(owners[is_valid.nonzero()[0]], items[is_valid], scores[is_valid])

    def take(self, entries: NDArray[Any]) -> "RankedLists":
        return RankedLists(self.owners[entries], self.items[entries], self.scores[entries])


class Request(NamedTuple):
    histories: Histories  # of the known items, with the scorer's fields
    seen: Histories  # with the events that the log's filters removed
    seconds: IndexArray  # [users]: the time that the prediction is for


class Predictor:
    def __init__(self, bundle: ModelBundle) -> None:
        self.bundle = bundle
        self.scorer = Scorer(bundle.model, bundle.cooccurrence)
        self.device = self.scorer.table.device
        self.item_count = len(bundle.item_map)
        self.id_cache = IdCache(bundle.item_map, self.device)

    @cached_property
    def _popularity(self) -> Tensor:
        return torch.from_numpy(self.bundle.fallback_popularity).to(self.scorer.table)

    @cached_property
    def _normalized_table(self) -> Tensor:
        return F.normalize(self.scorer.table.detach(), dim=1)

    def make_request(self, log: Interactions, at: Any) -> Request:
        item_map = self.bundle.item_map
        settings = self.bundle.settings
        if at is not None and self.bundle.event_index.newest_time is None and not settings.request_time:
            raise SeqrecError(f"at would do nothing: this model was trained without times; got {at!r:.80}.")
        histories = map_known_items(Histories.from_log(log), item_map.to_indices(log.item_ids))
        histories = self.scorer.prepare_histories(histories)
        seconds = parse_request_times(at, log.user_ids, settings.time_unit)
        min_seconds = self.bundle.min_request_seconds
        if min_seconds is not None:
            log_seconds = None if log.times is None else to_seconds(log.times, settings.time_unit)
            seconds[seconds == NO_TIME] = min_seconds if log_seconds is None else log_seconds.max(initial=min_seconds)
        if "next_seconds" in histories.fields:
            users = np.flatnonzero(histories.lengths)
            histories.fields["next_seconds"][(histories.starts + histories.lengths - 1)[users]] = seconds[users]
        seen = histories if log.unfiltered is None else get_unfiltered_histories(log.unfiltered, item_map)
        return Request(histories, seen, seconds)

    @torch.inference_mode()
    def find_top_k(
        self, request: Request, k: int, allow: ItemFilter, exclude: ItemFilter, remove_seen: bool
    ) -> RankedLists:
        excluded = request.seen if remove_seen else None
        if exclude.lists is not None:
            excluded = exclude.lists if excluded is None else excluded.concatenate(exclude.lists)
        # Users with the same pair of masks are scored together.
        groups = (allow.mask_indices + 1) * (len(exclude.masks) + 1) + exclude.mask_indices + 1
        order = np.argsort(groups, kind="stable")
        results = [RankedLists(groups[:0], groups[:0], np.zeros(0, np.float32))]
        for users in filter(len, np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)):
            mask = allow.masks[index] if (index := allow.mask_indices[users[0]]) >= 0 else None
            if (index := exclude.mask_indices[users[0]]) >= 0:
                mask = ~exclude.masks[index] if mask is None else mask & ~exclude.masks[index]
            if allow.lists is not None and allow.has_list is not None:
                ranked = self._rank_lists(request, users[allow.has_list[users]], allow.lists, excluded, mask)
                results.append(ranked.take((compute_ordinals(ranked.owners) < k) & (ranked.scores > -np.inf)))
                users = users[~allow.has_list[users]]
            # A large k must not cost more than the allowed items do.
            length = k if mask is None or k <= 20 else max(1, min(k, int(mask.sum())))
            for indices, scores, padded_excluded in self._iter_scores(request, users, excluded, length):
                results.append(RankedLists.from_top_k(indices, scores.find_top_k(length, padded_excluded, mask)))
        ranked = RankedLists(*map(np.concatenate, zip(*results, strict=True)))
        return ranked.take(np.argsort(ranked.owners, kind="stable"))

    def _rank_lists(
        self, request: Request, users: IndexArray, lists: Histories, excluded: Histories | None, mask: Tensor | None
    ) -> RankedLists:
        keys = lists.take(users).compute_item_keys(self.item_count)
        if excluded is not None:
            keys = keys[~is_in_sorted(keys, excluded.take(users).compute_item_keys(self.item_count))]
        if mask is not None:
            keys = keys[mask.cpu().numpy()[keys % self.item_count]]
        owners = users[keys // self.item_count]
        items = keys % self.item_count
        scores = self.score_pairs(request, owners, items)
        return RankedLists(owners, items, scores).take(np.lexsort((-scores, owners)))

    @torch.inference_mode()
    def score_pairs(self, request: Request, users: IndexArray, items: IndexArray) -> NDArray[np.float32]:
        """`users` must be ascending."""
        counts = np.bincount(users, minlength=len(request.seconds))
        pairs = Histories(items, compute_offsets(counts)[:-1], counts)
        result = np.empty(len(users), np.float32)
        for indices, scores, _ in self._iter_scores(request, np.flatnonzero(counts), None, 1):
            entries = pairs.take(indices).get_event_indices()
            owners = compute_owner_indices(compute_offsets(counts[indices]))
            result[entries] = scores.gather_pairs(owners, items[entries]).cpu().numpy()
        return result

    def _iter_scores(
        self, request: Request, users: IndexArray, exclude: Histories | None, k: int
    ) -> Iterator[tuple[IndexArray, Scores, Tensor | None]]:
        histories = request.histories
        known = users[histories.lengths[users] > 0]
        for chunk, scores in self.scorer.iter_scores(histories.take(known), exclude and exclude.take(known), k):
            yield known[chunk.indices], scores, chunk.exclude
        new = users[histories.lengths[users] == 0]
        for indices, padded in group_by_length(histories.lengths[new], exclude and exclude.take(new), k, self.device):
            seconds = torch.from_numpy(request.seconds[new[indices]]).to(self.device)
            yield new[indices], compute_fallback_scores(self._popularity, self.bundle.cooccurrence, seconds), padded

    @torch.inference_mode()
    def encode_users(self, histories: Histories) -> NDArray[np.float32]:
        """Return the index vectors of non-empty `histories`."""
        scorer = self.scorer
        vectors = np.empty((len(histories.lengths), scorer.to_index_vectors(scorer.table[:0]).shape[1]), np.float32)
        for chunk in scorer.iter_chunks(histories, None, 1):
            vectors[chunk.indices] = scorer.to_index_vectors(scorer.encode_chunk(chunk)).cpu().numpy()
        return vectors

    @torch.inference_mode()
    def find_nearest_items(self, items: IndexArray, k: int, allow: Tensor | None) -> RankedLists:
        table = self._normalized_table
        queries = torch.from_numpy(items).to(self.device)
        top = top_k_items(table[queries], table, k, exclude=queries.unsqueeze(1), allow=allow)
        return RankedLists.from_top_k(np.arange(len(items)), top)

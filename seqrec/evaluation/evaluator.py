"""Ranking metrics of a model, and of the baselines, on held-out visits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ..config.settings import Settings
from ..cooccurrence.features import Cooccurrence
from ..data.histories import Histories, IndexArray, compute_offsets, compute_owner_indices
from ..data.targets import Targets
from ..inference.scorer import Chunk, Scorer, Scores
from ..kernels import MISS, target_ranks
from ..kernels.ranking.ops import find_top_k_variants
from ..models import SequenceModel
from ..runtime.processes import ProcessGroup
from .baselines import REPEAT_BASELINES, Baselines
from .candidates import draw_negatives
from .list_statistics import ListStatistics
from .metrics import Evaluation, Metrics, break_rank_ties, compute_user_metrics

ScoringVariant = tuple[Cooccurrence | None, bool]  # the features to add, and `remove_seen`


class Evaluator:
    """One set of targets under one protocol. Each process ranks a shard of the visits.

    In `targets.visits`, an item that the model lacks has an index past its last item. With `cache_inputs`, the first
    call's inputs stay on the GPU, so every call must have the same model and variants.
    """

    def __init__(
        self,
        targets: Targets,
        popularity: IndexArray,
        settings: Settings,
        processes: ProcessGroup | None = None,
        *,
        cache_inputs: bool = False,
    ) -> None:
        self.settings = settings
        self.item_count = len(popularity)
        self.popularity = popularity
        # The per-user metrics are in the order of `users`.
        self.users, self._visit_users = np.unique(targets.users, return_inverse=True)
        self.user_count = len(self.users)
        self.processes = processes or ProcessGroup()
        self.cache_inputs = cache_inputs
        # The other splits are for comparing with papers, whose models are not told a target's time.
        self.time_field = "next_seconds" if settings.split == "time" else "seconds"
        self._cached_chunks: list[Chunk] | None = None
        stride = max(self.item_count, int(targets.visits.events.max(initial=0)) + 1)
        visits, items = np.divmod(targets.visits.compute_item_keys(stride), stride)
        # An unknown target, or a target after unknown items only, is a miss.
        is_rankable = (items < self.item_count) & (targets.histories.lengths > 0)[visits]
        lengths = np.bincount(visits[is_rankable], minlength=len(targets.users))
        rankable = targets._replace(visits=Histories(items[is_rankable], compute_offsets(lengths)[:-1], lengths))
        rankable = rankable.take(lengths > 0)
        self.missed_user_count = targets.num_users - rankable.num_users
        shard = np.arange(self.processes.rank, len(rankable.users), self.processes.world_size)
        self._sizes = np.bincount(visits, minlength=len(lengths))
        self._shard_visits = np.flatnonzero(lengths)[shard]
        self.targets = rankable.take(shard)._replace(visits=rankable.visits.take(shard).compact())
        self.negatives = None
        if settings.protocol != "full" and len(rankable.users):
            weights = popularity if settings.protocol == "popularity100" else np.ones_like(popularity)
            rng = np.random.default_rng(settings.seed)
            self.negatives = draw_negatives(rankable, weights, settings.remove_seen, rng)[shard]

    def evaluate_model(self, model: SequenceModel) -> Metrics:
        return self.evaluate_variants(model, [(None, self.settings.remove_seen)])[0].compute_means()

    @torch.inference_mode()
    def evaluate_variants(
        self, model: SequenceModel, variants: Sequence[ScoringVariant], *, describe_lists: bool = False
    ) -> list[Evaluation]:
        """Evaluate all variants in one pass. `describe_lists` adds `ListStatistics`, always of a full ranking."""
        k = min(self.settings.cutoffs[-1], self.item_count)
        scorers = {cooccurrence: Scorer(model, cooccurrence, self.time_field) for cooccurrence, _ in variants}
        encoder = scorers[next(filter(None, scorers), None)]  # a scorer with features reads every input field
        seen = self.targets.seen if any(remove_seen for _, remove_seen in variants) else None
        chunks = self._cached_chunks or encoder.iter_chunks(encoder.prepare_histories(self.targets.histories), seen, k)
        if self.cache_inputs and not encoder.table.is_cpu:
            chunks = self._cached_chunks = list(chunks)
        ranks = np.empty((len(variants), len(self.targets.visits.events)), np.int64)
        make_statistics = partial(ListStatistics, self.popularity, self.settings.cutoffs, self.user_count)
        statistics = [make_statistics() for _ in variants] if describe_lists else []
        for chunk in chunks:
            vectors = encoder.encode_chunk(chunk)
            visits = self.targets.visits.take(chunk.indices)
            items, offsets = visits.pack()
            owners = compute_owner_indices(offsets)
            scores = {key: scorer.compute_scores(vectors, chunk.histories) for key, scorer in scorers.items()}
            rankings = [(scores[key], chunk.exclude if remove_seen else None) for key, remove_seen in variants]
            # One list serves all of a visit's targets, whereas `target_ranks` makes a pass for each.
            needs_lists = len(items) > len(vectors) or any(x.boost is not None for x in scores.values())
            lists = []
            if describe_lists or (needs_lists and self.negatives is None):
                options = [(x.bias, exclude, x.boost) for x, exclude in rankings]
                top_lists = find_top_k_variants(vectors, encoder.table, k + 1, options)
                lists = [[x.cpu().numpy() for x in top] for top in top_lists]
            for accumulator, (_, top_items) in zip(statistics, lists, strict=False):
                accumulator.add_lists(self._visit_users[self._shard_visits[chunk.indices]], top_items[:, :k])
            for index, (variant_scores, exclude) in enumerate(rankings):
                if self.negatives is not None:
                    chunk_ranks = _rank_among_negatives(variant_scores, self.negatives[chunk.indices], owners, items)
                elif lists:
                    top_scores, top_items = lists[index]
                    chunk_ranks = _rank_in_lists(top_scores, top_items, owners, items, self.item_count)
                else:
                    targets = torch.from_numpy(items).to(vectors.device)
                    counted = target_ranks(vectors, encoder.table, targets, bias=variant_scores.bias, exclude=exclude)
                    chunk_ranks = counted.cpu().numpy()
                ranks[index, visits.get_event_indices()] = chunk_ranks
        results = list(map(self._compute_metrics, ranks))
        for index, accumulator in enumerate(statistics):
            per_user, coverage = accumulator.summarize(self.processes)
            results[index] = Evaluation(results[index].per_user | per_user, coverage)
        return results

    def evaluate_baselines(self, baselines: Baselines, observed: Histories) -> dict[str, Evaluation]:
        results: dict[str, Evaluation] = {}
        remove_seen = self.settings.remove_seen
        for name, chunks in baselines.make_rankers(self.targets, observed, self.settings.split == "time").items():
            if name in REPEAT_BASELINES and remove_seen and self.settings.protocol == "full":
                results[name] = results["popularity"]  # all the items that they prefer are removed
                continue
            ranks = np.empty(len(self.targets.visits.events), np.int64)
            for indices, ranker, contexts in chunks:
                targets = self.targets.take(indices)
                negatives = None if self.negatives is None else self.negatives[indices]
                ranks[targets.visits.get_event_indices()] = ranker.rank(contexts, targets, remove_seen, negatives)
            results[name] = self._compute_metrics(ranks)
        return results

    def _compute_metrics(self, ranks: IndexArray) -> Evaluation:
        cutoffs = self.settings.cutoffs
        visits = self._shard_visits.repeat(self.targets.visits.lengths)
        ranks = break_rank_ties(ranks, visits, is_sampled=self.negatives is not None)
        # Each visit is in one shard, so its hits stay adjacent.
        hits = self.processes.all_gather_object(np.stack([ranks, visits])[:, ranks <= cutoffs[-1]])
        ranks, visits = np.concatenate(hits, axis=1)
        return Evaluation(compute_user_metrics(ranks, visits, self._sizes, self._visit_users, cutoffs))


def _rank_in_lists(
    top_scores: np.ndarray, top_items: IndexArray, owners: IndexArray, targets: IndexArray, item_count: int
) -> IndexArray:
    """Look up the targets, which are sorted by owner and item. The lists' last column only reveals ties."""
    # Ties count against the target, so it gets the rank of the last item with its score.
    tie_ends = np.where(top_scores[:, :-1] > top_scores[:, 1:], np.arange(1, top_scores.shape[1]), MISS)
    list_ranks = np.minimum.accumulate(tie_ends[:, ::-1], axis=1)[:, ::-1]
    target_keys = owners * item_count + targets
    list_keys = np.arange(len(top_items))[:, None] * item_count + top_items[:, :-1]
    indices = np.minimum(np.searchsorted(target_keys, list_keys), len(targets) - 1)
    is_hit = (target_keys[indices] == list_keys) & (top_items[:, :-1] >= 0)
    ranks = np.full(len(targets), MISS)
    ranks[indices[is_hit]] = list_ranks[is_hit]
    return ranks


def _rank_among_negatives(scores: Scores, negatives: IndexArray, owners: IndexArray, targets: IndexArray) -> IndexArray:
    users = np.append(owners, np.arange(len(negatives)).repeat(negatives.shape[1]))
    pair_scores = scores.gather_pairs(users, np.append(targets, np.maximum(negatives, 0))).cpu().numpy()
    target_scores = pair_scores[: len(targets), None]
    negative_scores = pair_scores[len(targets) :].reshape(negatives.shape)
    return 1 + (~(negative_scores[owners] < target_scores) & (negatives[owners] >= 0)).sum(1)

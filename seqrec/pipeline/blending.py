"""Chooses, on validation data, how the co-occurrence features are blended with the network's scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import torch

from ..config.settings import Settings
from ..cooccurrence.features import TRENDING_COLUMN, Cooccurrence
from ..cooccurrence.weights import CandidateBatch, fit_weights, gather_features, select_candidates
from ..data.histories import Histories, compute_owner_indices
from ..data.inputs import add_input_fields
from ..data.targets import Targets
from ..evaluation.evaluator import Evaluator, ScoringVariant
from ..inference.scorer import Scorer
from ..models import SequenceModel

_MAX_VISITS = 20_000
_NETWORK_CANDIDATES = 64
# The list for users without a history is chosen on this share of the users, the newest ones.
_NEW_USER_SHARE = 0.2
_MIN_NEW_USERS = 200
_ENTRIES_PER_VISIT = 2**13  # bounds the memory of a chunk's features


def choose_blend(
    model: SequenceModel,
    cooccurrence: Cooccurrence,
    validation: Targets,
    evaluator: Evaluator,
    remove_seen_options: Sequence[bool],
) -> ScoringVariant:
    """Return the weighted features, or None if the network is better without them, and the better `remove_seen`."""
    trials: list[tuple[float, Cooccurrence | None, bool]] = []
    for remove_seen in remove_seen_options:
        weight_sets = evaluator.processes.run_on_rank_zero(
            partial(_fit_weight_sets, Scorer(model, cooccurrence, evaluator.time_field), validation, remove_seen)
        )
        blends = [None, *(replace(cooccurrence, weights=weights) for weights in weight_sets)]
        results = evaluator.evaluate_variants(model, [(blend, remove_seen) for blend in blends])
        network_ndcg, *ndcgs = (result.compute_means()["ndcg@10"] for result in results)
        trials.append((network_ndcg, None, remove_seen))
        # The network was trained on each history's last input, so it looks better here than it is in use. The blend
        # with half its weight therefore wins unless it is behind by about a standard error.
        if ndcgs:
            index = int(ndcgs[1] > max(network_ndcg, ndcgs[0] * (1 - evaluator.user_count**-0.5)))
            trials.append((ndcgs[index], blends[1 + index], remove_seen))
    return max(trials, key=itemgetter(0))[1:]


def choose_trending_list(cooccurrence: Cooccurrence, histories: Histories, settings: Settings) -> Cooccurrence:
    """Choose the half-life that best predicts the first events of the newest users, unless all-time counts do."""
    tables = cooccurrence.tables
    if not len(tables.timestamps):
        return cooccurrence
    first_events = histories.starts[histories.lengths > 0]
    seconds = add_input_fields(histories, settings, ["seconds"]).fields["seconds"][first_events]
    count = min(_MAX_VISITS, max(_MIN_NEW_USERS, int(_NEW_USER_SHARE * len(seconds))))
    newest = np.argsort(seconds, kind="stable")[-count:]
    targets = tables.totals.new_tensor(histories.events[first_events[newest], np.newaxis], dtype=torch.int64)
    snapshots = cooccurrence.find_snapshot_indices(targets.new_tensor(seconds[newest]))
    # The all-time counts must not include the events that they predict.
    earlier = np.bincount(histories.events[first_events[newest]], minlength=len(tables.totals))
    all_time = (tables.totals - tables.totals.new_tensor(earlier)).topk(min(10, len(tables.totals))).indices
    lists = [all_time, *tables.popular_items[..., :10][snapshots].unbind(1)]
    best = int(np.argmax([int((top_items == targets).sum()) for top_items in lists]))
    return replace(cooccurrence, weights={**cooccurrence.weights, TRENDING_COLUMN: best - 1}) if best else cooccurrence


@torch.inference_mode()
def _fit_weight_sets(scorer: Scorer, validation: Targets, remove_seen: bool) -> list[dict[str, float]]:
    cooccurrence = scorer.cooccurrence
    assert cooccurrence is not None
    validation = validation.sample(_MAX_VISITS)
    visit_weights = validation.weights / validation.visits.lengths
    histories = scorer.prepare_histories(validation.histories)
    with_recency = scorer.time_field == "next_seconds"
    batches = []
    for chunk, scores in scorer.iter_scores(histories, validation.seen if remove_seen else None, _ENTRIES_PER_VISIT):
        recent = scorer.get_recent_events(chunk.histories)
        groups = cooccurrence.compute_features(recent, with_repeats=not remove_seen, with_recency=with_recency)
        candidates = select_candidates(scores.find_top_k(_NETWORK_CANDIDATES, chunk.exclude)[1], groups)
        rows = candidates.clamp(min=0)
        network_scores = torch.bmm(scores.table[rows], scores.vectors.unsqueeze(2)).squeeze(2)
        network_scores = network_scores if scores.bias is None else network_scores + scores.bias[rows]
        features, is_valid = gather_features(
            candidates, network_scores, cooccurrence.log_popularity, groups, chunk.exclude
        )
        targets, offsets = validation.visits.take(chunk.indices).pack()
        stride = len(scores.table)
        keys = torch.arange(len(rows), device=rows.device).unsqueeze(1) * stride + rows
        is_hit = is_valid & torch.isin(keys, keys.new_tensor(compute_owner_indices(offsets) * stride + targets))
        if scorer.model.item_features is None:
            # Without events or features, an item ranks at random, and would teach the weights to avoid known items.
            is_hit &= (features[..., 1:] != 0).any(2)
        target_weights = is_hit * features.new_tensor(visit_weights[chunk.indices, np.newaxis])
        batches.append(CandidateBatch(*(tensor[is_hit.any(1)] for tensor in (features, is_valid, target_weights))))
    names = [name for group in groups for name in group.names]
    weight_sets = fit_weights(batches, names)
    # A weight of -1 cancels the popularity that the network learned. Under the time split, a lower one stands for the
    # items' age. It would penalize the trending items once a refit has trained on them, so the feature is dropped.
    if with_recency and any(weights["popularity"] < -1 for weights in weight_sets):
        for batch in batches:
            batch.features[..., 1] = 0
        return fit_weights(batches, names)
    return weight_sets

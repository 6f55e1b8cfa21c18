"""The training data of an update: the new events, mixed with old ones against forgetting."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..config.settings import Settings
from ..data.histories import Histories, IndexArray, compute_offsets
from ..data.inputs import add_input_fields
from ..inference.scorer import Scorer
from ..storage.bundle import ModelBundle
from ..storage.event_index import EventState

_TOKEN_BUDGET = 1 / 8  # of training from scratch up to the best epoch
_MAX_PASSES = 10
_CONTEXT_EVENTS = 20  # before a user's first new event
_REPLAY_RATIO = 0.5  # old events per new event
# Generating a history costs as much as training on it several times, so each one is reused.
_GENERATED_REUSE_COUNT = 4
_MAX_GENERATED_LENGTH = 16
_GENERATION_TOP_K = 50


def build_update_histories(
    bundle: ModelBundle,
    histories: Histories,
    is_trained_item: NDArray[np.bool_],
    settings: Settings,
    passes: int | None,
) -> tuple[Histories, int]:
    """Return one long epoch with several passes over the new events, and the number of passes.

    `histories` has the field "state", with each event's `EventState`. `is_trained_item` is indexed by item.
    """
    is_untrained_item = ~is_trained_item[histories.events]
    is_new = histories.fields["state"] < EventState.TRAINED
    fields = bundle.model.get_batch_fields(settings)
    rng = np.random.default_rng(settings.seed)
    histories = add_input_fields(histories, settings, fields)
    new_indices = np.append(np.flatnonzero(is_new), len(is_new))
    first_new = new_indices[np.searchsorted(new_indices, histories.starts)]
    old_lengths = np.minimum(first_new - histories.starts, histories.lengths)
    skipped = np.maximum(old_lengths - min(_CONTEXT_EVENTS, settings.max_len), 0)
    recent = histories.skip_events(skipped)
    recent = recent.take((old_lengths < histories.lengths) & (recent.lengths > 1))
    tokens = int(recent.lengths.sum())
    trained_count = bundle.event_index.trained_count
    budget = _TOKEN_BUDGET * bundle.metrics["best_epoch"] * (trained_count + np.count_nonzero(is_new))
    # A new item starts from nothing, so its events need as many passes as training from scratch would give them.
    new_item_share = float(is_untrained_item[is_new].mean()) if is_new.any() else 0.0
    budget_passes = int(np.clip(budget / (1 + _REPLAY_RATIO) // max(tokens, 1), 1, _MAX_PASSES))
    passes = passes or max(budget_passes, round(new_item_share * bundle.metrics["best_epoch"]))
    replay_count = int(_REPLAY_RATIO * passes * tokens)
    # Generative replay stands in for the share of the old events that the log lacks.
    generated_count = replay_count * (trained_count - int((~is_new).sum())) // max(trained_count, 1)
    old = _sample_histories(histories._replace(lengths=old_lengths), replay_count - generated_count, passes, rng)
    parts = [recent] * passes + [old]
    if generated_count > replay_count // 10:
        generated = _generate_histories(bundle, -(-generated_count // _GENERATED_REUSE_COUNT), histories, rng)
        parts += [add_input_fields(generated, settings, fields)] * _GENERATED_REUSE_COUNT
    parts = [part.compact() for part in parts if part.fields.keys() == recent.fields.keys()]
    lengths = np.concatenate([part.lengths for part in parts])
    values = {name: np.concatenate([part.fields[name] for part in parts]) for name in recent.fields}
    return Histories(
        np.concatenate([part.events for part in parts]), compute_offsets(lengths)[:-1], lengths, values
    ), passes


def count_trained_events(bundle: ModelBundle, histories: Histories) -> IndexArray:
    """Return each item's count, less its events in `histories` that were counted but not trained on."""
    counted = histories.events[histories.fields["state"] == EventState.COUNTED]
    counts = -np.bincount(counted, minlength=max(len(bundle.popularity), histories.events.max(initial=0) + 1))
    counts[: len(bundle.popularity)] += bundle.popularity
    return counts


def _sample_histories(histories: Histories, event_count: int, max_passes: int, rng: np.random.Generator) -> Histories:
    """Draw histories with about `event_count` events in total. None is repeated before all have been drawn."""
    users = np.flatnonzero(histories.lengths > 1)
    passes = min(max_passes, -(-event_count // max(1, int(histories.lengths[users].sum()))))
    users = np.concatenate([users[:0], *(rng.permutation(users) for _ in range(passes))])
    return histories.take(users[compute_offsets(histories.lengths[users])[:-1] < event_count])


@torch.inference_mode()
def _generate_histories(bundle: ModelBundle, event_count: int, log: Histories, rng: np.random.Generator) -> Histories:
    """Sample histories from the model. They have no event types or times, except raw times that it reads from `log`."""
    mean_length = bundle.event_index.trained_count // bundle.metrics["users"]["all"]
    length = min(max(mean_length, 3), _MAX_GENERATED_LENGTH)
    count = -(-event_count // length)
    popularity = bundle.fallback_popularity
    k = min(_GENERATION_TOP_K, len(popularity))
    scorer = Scorer(bundle.model)
    items = np.zeros(count * length, np.int64)
    starts = np.arange(count) * length
    items[starts] = rng.choice(len(popularity), count, p=popularity / popularity.sum())
    fields = (
        {"times": np.sort(rng.choice(log.fields["times"], (count, length))).flatten()} if "times" in log.fields else {}
    )
    for position in range(1, length):
        prefixes = scorer.prepare_histories(Histories(items, starts, np.full(count, position), fields))
        for chunk, scores in scorer.iter_scores(prefixes, prefixes if bundle.settings.remove_seen else None, k):
            top_scores, top_items = (tensor.cpu().numpy() for tensor in scores.find_top_k(k, chunk.exclude))
            choices = (top_scores + rng.gumbel(size=top_scores.shape)).argmax(1)
            items[starts[chunk.indices] + position] = top_items[np.arange(len(choices)), choices].clip(min=0)
    return Histories(items, starts, np.full(count, length), fields)

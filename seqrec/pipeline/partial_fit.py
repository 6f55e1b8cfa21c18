"""`partial_fit` from start to end: fine-tunes a copy of a trained model on a newer log."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F

from ..config.settings import Settings
from ..cooccurrence.tables import count_cooccurrences
from ..data.histories import Histories, IndexArray
from ..data.id_map import map_known_items
from ..data.interactions import Interactions
from ..data.reading import Items
from ..data.reading.cells import find_id_characters
from ..data.reading.item_catalogue import update_item_features
from ..errors import SeqrecError
from ..evaluation.new_log import NoTargetsError, evaluate_new_events
from ..models import SequenceModel
from ..runtime.processes import ProcessGroup
from ..runtime.randomness import fork_random_state
from ..storage.bundle import ModelBundle
from ..storage.event_index import EventState
from ..training.trainer import Trainer
from .catalogue import find_remaining_items, resize_item_embeddings, select_bundle_items
from .progress import Reporter
from .replay import build_update_histories, count_trained_events
from .statistics import remove_outlier_users
from .trainer_setup import open_trainer, use_device_settings

# The settings that an update may change, besides the device settings.
UPDATE_SETTINGS = ("epochs", "learning_rate", "batch_size", "seed")
_AVERAGED_SHARE = 0.2  # of the update's steps


def update_model(
    bundle: ModelBundle,
    log: Interactions,
    items: Items | None,
    removed_ids: Any,
    settings: Settings,
    passes: int | None,
    processes: ProcessGroup,
    reporter: Reporter,
) -> ModelBundle:
    """`settings` has its device and precision resolved. `passes` go over the new events, and 0 skips the training."""
    for option in log.dropped_options:
        raise SeqrecError(
            f"The model was trained with {option}={bundle.reading[option]!r}, and this log has no column for it. "
            "Restore the column, or name it in `read` (on the command line, with --rating-column or --kind-column)."
        )
    updates = bundle.metrics.get("updates", [])
    report: dict[str, Any] = {"before": None}
    target_state = EventState.COUNTED if passes == 0 else EventState.TRAINED
    with use_device_settings(settings) as stack:
        known = bundle.find_known_events(log)
        log = known.log
        is_new = known.states < target_state
        if not is_new.any() and items is None and removed_ids is None:
            raise SeqrecError(f"There is nothing to learn: the model already has all {log.num_events:,} events.")
        with suppress(NoTargetsError):
            report["before"] = None if passes == 0 else evaluate_new_events(bundle, known, bundle.settings)
        # A removed item returns only with a new event.
        item_map = bundle.item_map.extend(log.item_ids.take(np.unique(log.items[known.states < EventState.COUNTED])))
        item_map, (features, notes, _) = update_item_features(item_map, bundle.features, items, settings.text_model)
        remaining = None if removed_ids is None else find_remaining_items(item_map, removed_ids)
        histories = Histories.from_log(log)
        histories = histories._replace(fields={**histories.fields, "state": known.states})
        histories = map_known_items(histories, item_map.to_indices(log.item_ids))
        popularity = _add_counts(bundle.popularity, histories, len(item_map))
        report |= {"new_events": int(is_new.sum()), "new_items": len(item_map) - len(bundle.item_map), "notes": notes}
        reporter.show_update(report)
        model = resize_item_embeddings(bundle, settings, features, popularity, will_train=passes != 0)
        report["passes"] = 0
        if passes != 0:
            is_trained_item = count_trained_events(bundle, histories) != 0
            train, report["passes"] = build_update_histories(bundle, histories, is_trained_item, settings, passes)
            if train.lengths.any():
                trained_items = np.flatnonzero(is_trained_item)
                epoch = len(updates) + 1
                report |= _fine_tune(model, train, trained_items, settings, epoch, processes, reporter, stack)
    inliers = remove_outlier_users(histories)
    cooccurrence = bundle.cooccurrence
    if cooccurrence is not None:
        is_complete = np.count_nonzero(known.states) == len(bundle.event_index.states)
        base = None if is_complete else cooccurrence.tables
        is_uncounted = is_complete | (histories.fields["state"] == EventState.NEW)
        tables = count_cooccurrences(inliers, len(item_map), settings, base=base, is_new=is_uncounted)
        trained_totals = F.pad(cooccurrence.network_totals, (0, report["new_items"])) if passes == 0 else None
        cooccurrence = replace(cooccurrence, tables=tables, trained_totals=trained_totals)
    states = np.maximum(known.states, np.uint8(target_state))
    updated = replace(
        bundle,
        model=model.eval(),
        item_map=item_map,
        popularity=popularity,
        fallback_popularity=_add_counts(bundle.fallback_popularity, inliers, len(item_map)),
        event_index=bundle.event_index.add_events(log, known.entries, states, settings.time_unit),
        metrics=bundle.metrics | {"updates": [*updates, report]},
        reading={**bundle.reading, "id_characters": find_id_characters(item_map.ids)},
        features=features,
        cooccurrence=cooccurrence,
    )
    report["removed_items"] = 0 if remaining is None else len(item_map) - len(remaining)
    return updated if remaining is None else select_bundle_items(updated, remaining, settings)


def _add_counts(counts: IndexArray, histories: Histories, item_count: int) -> IndexArray:
    uncounted = histories.select_fields(()).filter_events(histories.fields["state"] < EventState.COUNTED)
    return np.pad(counts, (0, item_count - len(counts))) + uncounted.count_items(item_count)


def _fine_tune(
    model: SequenceModel,
    train: Histories,
    trained_items: IndexArray,
    settings: Settings,
    epoch: int,
    processes: ProcessGroup,
    reporter: Reporter,
    backend_stack: ExitStack,
) -> dict[str, float]:
    settings = replace(settings, windows="all", averaging=_AVERAGED_SHARE * bool(settings.averaging))
    make_trainer = partial(Trainer, model, settings, model.num_items, train, processes, trained_items=trained_items)
    with open_trainer(make_trainer, settings.device, backend_stack) as trainer:
        with fork_random_state(trainer.device), reporter.track_steps("update") as on_step:
            entry = trainer.train_epoch(epoch, on_step)
        trainer.finish().zero_grad()
    return {name: entry[name] for name in ("loss", "train_seconds")}

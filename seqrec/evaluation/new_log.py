"""Evaluates a trained model on the events of a log that it was neither trained nor validated on."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..config.settings import Settings
from ..data.histories import Histories, IndexArray
from ..data.id_map import map_known_items
from ..data.seen import add_filtered_events
from ..data.splits import has_visits, split_log
from ..data.targets import Targets, compute_visit_bounds, make_targets
from ..errors import SeqrecError
from ..storage.bundle import ModelBundle
from ..storage.event_index import EventState, KnownEvents
from .baselines import Baselines
from .evaluator import Evaluator
from .report import HeldOutSet, build_report, count_targets, describe_protocol


class NoTargetsError(SeqrecError):
    pass


def evaluate_new_events(
    bundle: ModelBundle, known: KnownEvents, settings: Settings, *, resplit: bool = False, per_user: bool = False
) -> dict[str, Any]:
    """With `resplit`, score only those new events that are test events under `settings.split`."""
    log = known.log
    by_visit = settings.split != "leave_one_out" and has_visits(log) if resplit else known.by_visit
    lacks_times = by_visit and log.times is None
    by_visit = by_visit and not lacks_times
    starts = known.prefix_lengths
    if resplit:
        starts = np.maximum(starts, split_log(log, settings, by_visit=by_visit).before_test.lengths)
    targets = make_targets(log, compute_visit_bounds(log, by_visit), starts, log.lengths)
    is_target = log.match_event_types(settings.target_kinds)
    sizes = count_targets(log, targets.select_events(is_target))
    known_count = int(known.prefix_lengths.sum())
    if sizes["visits"] == 0:
        raise NoTargetsError(
            f"There is nothing to evaluate: the model was trained or chosen on {known_count:,} of these "
            f"{log.num_events:,} events, and none of the others {'is a test event' if resplit else 'follows a visit'}. "
            "Its held-out results are in its metrics. To measure it again, use whole histories with newer events, or "
            "fit with refit=False (without --refit)."
        )
    items = bundle.item_map.to_indices(log.item_ids)
    if items.max() < 0:
        raise NoTargetsError(f"The model knows none of this log's items, such as {log.item_ids[0].as_py()!r}.")
    targets = add_filtered_events(_map_targets(targets, items, len(bundle.item_map)), log, by_visit, bundle.item_map)
    evaluator = Evaluator(targets.select_events(is_target), bundle.popularity, settings)
    histories = map_known_items(Histories.from_log(log), items)
    states = known.states[items[log.items] >= 0]
    is_counted = states >= (EventState.VALIDATED if settings.split == "time" else EventState.TRAINED)
    validated = histories.select_fields(()).filter_events(is_counted & (states == EventState.VALIDATED))
    popularity = bundle.popularity + validated.count_items(len(bundle.item_map))
    baselines = Baselines(histories.select_fields(()).filter_events(is_counted), popularity)
    new_events = histories.filter_events(states == EventState.NEW)
    cooccurrence = bundle.cooccurrence and bundle.cooccurrence.extend_popularity(new_events, settings)
    test_set = HeldOutSet(evaluator, baselines, histories, cooccurrence)
    report, user_metrics = build_report(bundle.model, {"test": test_set}, {"test": sizes})
    if lacks_times:
        report["notes"].append("The run held out whole visits. This log has no times, so each event counts as one.")
    if per_user:
        columns = {name: pa.array(values, from_pandas=True) for name, values in user_metrics.items()}
        report["per_user"] = pa.table({"user_id": log.user_ids.take(evaluator.users)} | columns)
    return {
        "model": bundle.model.name,
        "protocol": describe_protocol(settings, by_visit),
        **report,
        "users": {"all": log.num_users, "test": evaluator.user_count, "counted_as_misses": evaluator.missed_user_count},
        "events": {"all": log.num_events, "scored": sizes["events"], "trained_or_chosen_on": known_count},
        "unknown_events": int(np.count_nonzero(items[log.items] < 0)),
    }


def _map_targets(targets: Targets, items: IndexArray, item_count: int) -> Targets:
    """Map to the model's item indices. Each unknown target gets a distinct index from `item_count` up."""
    all_items = np.where(items < 0, item_count + np.arange(len(items)), items)
    visits = targets.visits._replace(events=all_items[targets.visits.events])
    histories, seen = (map_known_items(part, items) for part in (targets.histories, targets.seen))
    return Targets(targets.users, histories, seen, visits)

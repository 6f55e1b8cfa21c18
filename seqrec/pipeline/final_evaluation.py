"""The closing evaluation of a run: the model, its co-occurrence features and the baselines on the held-out events."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..config.settings import Settings
from ..cooccurrence.features import Cooccurrence
from ..cooccurrence.tables import count_cooccurrences
from ..data.histories import Histories
from ..data.interactions import Interactions
from ..data.targets import Targets
from ..evaluation.baselines import Baselines
from ..evaluation.comparison import pack_user_metrics
from ..evaluation.evaluator import Evaluator
from ..evaluation.report import HeldOutSet, build_report, count_targets, describe_protocol
from ..models import SequenceModel
from ..runtime.processes import ProcessGroup
from ..storage.bundle import UserResults
from .split_choice import describe_cuts, describe_future_events, has_shared_clock
from .start import RunData
from .statistics import remove_outlier_users


class HeldOutResults(NamedTuple):
    metrics: dict[str, Any]
    user_results: UserResults
    cooccurrence: Cooccurrence | None  # counts all events before the test set


def build_cooccurrence(
    log: Interactions, histories: Histories, settings: Settings, weights: Mapping[str, float]
) -> Cooccurrence:
    """Count `histories`, which are part of `log`. Popularity over time needs a clock that all users share."""
    histories = histories if has_shared_clock(log) else histories.select_fields(["kinds"])
    tables = count_cooccurrences(remove_outlier_users(histories), log.num_items, settings)
    return Cooccurrence(tables, settings.kinds, weights)


def evaluate_held_out(
    model: SequenceModel,
    cooccurrence: Cooccurrence | None,
    data: RunData,
    validation_sample: Targets,
    settings: Settings,
    processes: ProcessGroup,
) -> HeldOutResults:
    """`cooccurrence` is for the validation set, of which only `validation_sample` is ranked."""
    log, split, *_ = data
    is_time_split = settings.split == "time"
    all_events = Histories.from_log(log)
    test_events = all_events.skip_events(split.before_test.lengths)
    popularity = split.train.count_items(log.num_items)
    baselines = test_baselines = Baselines(split.train, popularity)
    if is_time_split:
        test_baselines = Baselines(split.before_test, split.before_test.count_items(log.num_items))
    before_test = cooccurrence and build_cooccurrence(log, split.before_test, settings, cooccurrence.weights)
    if cooccurrence and before_test and is_time_split:
        before_test = replace(before_test, trained_totals=cooccurrence.tables.totals)
    test_cooccurrence = before_test and before_test.extend_popularity(test_events, settings)
    parts = {
        "validation": (validation_sample, baselines, split.before_test, cooccurrence),
        "test": (split.test, test_baselines, all_events, test_cooccurrence),
    }
    sets = {
        name: HeldOutSet(Evaluator(targets, popularity, settings, processes), part_baselines, observed, features)
        for name, (targets, part_baselines, observed, features) in parts.items()
        if len(targets.users)
    }
    sizes = {name: count_targets(log, targets) for name, (targets, *_) in parts.items()}
    user_counts = {name: targets.num_users for name, (targets, *_) in parts.items()}
    report, user_metrics = build_report(model, sets, sizes)
    metrics = {
        "model": model.name,
        "protocol": (describe_cuts(log, split) if is_time_split else {}) | describe_protocol(settings, split.by_visit),
        **report,
        "users": {"all": log.num_users, **user_counts, "trained_on_only": split.untested_user_count},
    }
    metrics["notes"] += data.warnings + ([] if is_time_split else describe_future_events(log, split))
    sample_size = len(validation_sample.users)
    if sample_size < len(split.validation.users):
        visit_count = len(split.validation.users)
        metrics["notes"].append(f"The validation metrics are from {sample_size:,} of its {visit_count:,} visits.")
    if cooccurrence:
        metrics["count_weights"] = cooccurrence.weights
        metrics["notes"].append("For the test metrics, co-occurrences include the validation events and no test event.")
    return HeldOutResults(metrics, pack_user_metrics(log, split.test, user_metrics), before_test)

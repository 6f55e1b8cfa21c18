"""Prepares a run: splits the log and resolves the settings, or checks both against the stored run."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..config.settings import DEVICE_SETTINGS, Settings
from ..data.features import ItemFeatures
from ..data.inputs import get_event_type_order, get_source_fields
from ..data.interactions import Interactions
from ..data.reading import Items
from ..data.reading.item_catalogue import add_item_table
from ..data.splits import Split, split_log
from ..errors import SeqrecError
from ..models import SequenceModel
from ..storage.event_index import compute_fingerprint
from ..storage.run_record import RunRecord
from .defaults import resolve_settings, should_validate_remove_seen
from .split_choice import choose_split, get_min_period_users
from .statistics import compute_statistics


class FitOptions(NamedTuple):
    """What the user requested."""

    model_class: type[SequenceModel]
    preset: str
    settings: dict[str, Any]
    refit: bool


class RunData(NamedTuple):
    log: Interactions  # in the form that the run started on, including the item table's items
    split: Split
    features: ItemFeatures | None
    warnings: list[str]  # for the notes in the run's metrics


def start_run(
    log: Interactions, items: Items | None, options: FitOptions, world_size: int, *, is_resumable: bool
) -> tuple[RunRecord, RunData]:
    model_class, preset, requested, refit = options
    _check_event_types(log, requested)
    if "text_model" in requested and items is None:
        raise SeqrecError(f"text_model would do nothing: no item table is given for {requested['text_model']!r}.")
    logged_item_count = log.num_items
    log, (features, _, warnings) = add_item_table(log, items, requested.get("text_model", Settings.text_model))
    method, split, split_notes = choose_split(log, preset, requested)
    requested = requested | {"split": method}
    log = replace(log, notes=(*log.notes, *split_notes))
    warnings += split_notes
    if not split.train.lengths.any():
        raise SeqrecError(f"There is nothing to train on: all {log.num_events:,} events of the log are held out.")
    min_users = get_min_period_users(log.num_users) if method == "time" else None
    statistics = compute_statistics(split, log.num_items, log.kind_names, log.num_items - logged_item_count, min_users)
    settings = resolve_settings(model_class, preset, requested, statistics, world_size)
    reordered = log.reorder_event_types(get_event_type_order(settings))
    data = RunData(reordered, split if reordered is log else split_log(reordered, settings), features, warnings)
    fingerprint = _compute_run_fingerprint(model_class, settings, data) if is_resumable else ""
    validates_remove_seen = should_validate_remove_seen(requested, statistics, settings)
    return RunRecord(model_class, preset, settings, fingerprint, refit, validates_remove_seen, split_notes), data


def resume_run(
    log: Interactions, items: Items | None, options: FitOptions, stored: dict[str, Any]
) -> tuple[RunRecord, RunData]:
    record = RunRecord.from_stored(stored, options.model_class)
    settings = record.settings
    log = log.reorder_event_types(get_event_type_order(settings))
    log, (features, _, warnings) = add_item_table(log, items, settings.text_model)
    warnings += record.split_notes
    for variant, split in record.iter_splits(log):
        data = RunData(variant, split, features, warnings)
        if record.fingerprint == _compute_run_fingerprint(record.model_class, settings, data):
            break
    else:
        raise SeqrecError(
            f"Cannot resume on {log!r}: the run was started on other data or item features, or on data read with "
            "other options."
        )
    original = vars(settings) | {"preset": record.preset}
    changeable = DEVICE_SETTINGS if record.refit_history else (*DEVICE_SETTINGS, "epochs")
    for name, value in (options.settings | ({} if options.preset == "default" else {"preset": options.preset})).items():
        if name not in changeable and value != original[name]:
            raise SeqrecError(f"Cannot resume with {name} {value!r}: the run was started with {original[name]!r}.")
    return replace(record, settings=replace(settings, **options.settings), refit=options.refit or record.refit), data


def _check_event_types(log: Interactions, requested: dict[str, Any]) -> None:
    hint = f"Its kinds are {', '.join(log.kind_names)}." if log.kind_names else "Read it with a kind_column."
    for name in ("kinds", "target_kinds"):
        for event_type in requested.get(name, ()):
            if event_type not in log.kind_names:
                raise SeqrecError(f"{name} has {event_type!r}, and the log has no such kind of event. {hint}")


def _compute_run_fingerprint(model_class: type[SequenceModel], settings: Settings, data: RunData) -> str:
    fields = get_source_fields(model_class.get_batch_fields(settings)) | ({"times"} if settings.counts else set())
    return compute_fingerprint(data.log, data.split, fields, data.features)

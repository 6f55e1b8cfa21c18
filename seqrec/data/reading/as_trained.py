"""Read a log with the options of a model's training log, where the source has their columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..filters import restore_filtered_users
from ..interactions import Interactions
from .columns import ROW_ORDER, MissingColumnError, NoColumnsError
from .reader import read_interactions
from .tables import LogSource

ITEM_SYNTAX_KEYS = ("id_characters", "split_cells")  # entries of `reading` that are observations, not options


def read_as_trained(source: LogSource, trained: Mapping[str, Any], **options: Any) -> Interactions:
    """`trained` is the training log's `reading`. `options` override it, and are never dropped."""
    options = {name: value for name, value in options.items() if value is not None}
    remembered = {name: value for name, value in trained.items() if name not in (*options, *ITEM_SYNTAX_KEYS)}
    if isinstance(source, Interactions):
        options.setdefault("collapse_repeats", "collapse_repeats" in remembered.keys() - source.reading.keys())
        return read_interactions(source, **options)
    source = source.read_all() if isinstance(source, pa.RecordBatchReader) else source  # a retry reads it again
    is_table = True
    while True:
        try:
            log = read_interactions(source, **remembered, **options, _trained=trained)
            break
        except MissingColumnError as error:
            if not (unusable := _get_dependent_options(error.role, remembered)):
                raise
            is_table = not isinstance(error, NoColumnsError)
            remembered = {name: value for name, value in remembered.items() if name not in unusable}
    if "min_rating" in trained and "min_rating" not in log.reading:
        note = f"min_rating={trained['min_rating']:g} needs ratings. This log has none, so every event is kept."
        log = replace(log, notes=(*log.notes, note))
    dropped = tuple(name for name in ("min_rating", "kind_column") if name in trained and name not in log.reading)
    log = replace(log, dropped_options=dropped) if dropped and is_table else log
    return log if "k_core" in options else restore_filtered_users(log)


def _get_dependent_options(role: str, remembered: Mapping[str, Any]) -> set[str]:
    """Return the stored options to drop because the source has no column for `role`."""
    if f"{role}_column" not in remembered:
        return {"min_rating"} & remembered.keys() if role == "rating" else set()
    # Column numbers and row order do not apply to a source with another layout.
    positional = {name for name, value in remembered.items() if name.endswith("_column") and _is_positional(value)}
    return {f"{role}_column"} | (set() if role in ("rating", "kind") else positional)


def _is_positional(value: str) -> bool:
    return value == ROW_ORDER or value.replace(",", "").isdigit()

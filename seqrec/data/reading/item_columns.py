"""Infer the feature type of an item table's column, and parse its cells."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..histories import IndexArray
from .cells import split_cells
from .columns import TIME_PATTERNS, classify_time_values, normalize_name
from .tables import SAMPLE_ROWS, InvalidValueError, contains, is_list, matches_all
from .times import parse_times
from .values import NUMBER, PLACEHOLDERS, is_blank

_TEXT_NAME = "(title|desc|description|summary|text|overview|abstract|headline)$|^(item|product|movie)?name$"
_CODE_NAME = r"(?i:(id|code|category|type|class|group|brand|tag|genre|zip|(\b|_)(no|nr|number)))\W*(:\w+)?$|[a-z]No$"
_MAX_INTEGER_CATEGORIES = 16
_QUANTITY = r"^(?P<prefix>\D*?(?:\pL\.)?)(?P<number>[-+]?[.,]?\d(?:[\d.,' ]*\d)?(?:[eE][-+]?\d+)?)(?P<suffix>\D*)$"
_PRICE_OR_FRACTION = r"\p{Sc}|\d[.,](\d\d|[1-9])|^[-+]?[.,]\d|\d[eE][-+]?\d"
_LIST_OF_NUMBERS = r"\||^\[|^\d+(,\d+)+,(\d\d?|\d{4,})$|^\d{3}(,\d+){2,}$"  # commas that do not group thousands


def infer_type(name: str, values: pa.ChunkedArray) -> str:
    """Return a column's feature type, or an empty string if it is empty or has an unsupported dtype."""
    if is_list(values.type) and pa.types.is_floating(values.type.value_type):
        return "vector"
    is_listed = is_list(values.type)
    values = pc.list_flatten(values, recursive=True) if is_listed else values
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        return ""
    if not len(cells := to_text(values).drop_null()) or (is_listed and pa.types.is_floating(values.type)):
        return ""
    if not is_listed and (pa.types.is_temporal(values.type) or _has_dates(cells)):
        return "number"
    if re.search(_TEXT_NAME, normalize_name(name)) and not matches_all(cells, NUMBER):
        return "text"
    if not is_listed and _is_measurement(name, cells):
        return "number"
    if not is_listed and (matches_all(cells, r"(?s)^\[.*\]$") or contains(cells, "|")):
        is_listed = True
        cells = pc.list_flatten(split_cells(cells[:1000], "|;,"))
        if matches_all(parts := pc.list_flatten(split_cells(cells)), NUMBER) and _count(parts, "[.e]") > len(parts) / 2:
            return "vector"
    elif not is_listed and _count(cells, "[,;]") > len(cells) / 5:
        parts = pc.list_flatten(split_cells(cells))
        if len(parts.unique()) < len(parts) / 4:
            return "list"
    is_prose = _count(cells, r"(\s+\S+){4}" if is_listed else r"\s.*\s") > len(cells) / 2
    return "text" if is_prose and len(cells.unique()) > len(cells) / 2 else "list" if is_listed else "category"


def _is_measurement(name: str, cells: pa.ChunkedArray) -> bool:
    if _count(cells, r"\d") <= len(cells) / 2 or _count(cells, _LIST_OF_NUMBERS) > len(cells) / 10:
        return False
    numbers = cells.filter(np.isfinite(_parse_quantities(cells, "", [])[0]))
    is_code = len(numbers.unique()) <= _MAX_INTEGER_CATEGORIES or re.search(_CODE_NAME, name) or contains(cells, "|")
    is_count = not is_code and matches_all(numbers, r"^[-+]?\d")
    return len(numbers) > len(cells) / 4 and (is_count or _count(numbers, _PRICE_OR_FRACTION) > 0)


def _has_dates(cells: pa.ChunkedArray) -> bool:
    sample = cells.drop_null()[:SAMPLE_ROWS]
    is_numeric = _count(sample, NUMBER) >= len(sample) / 2
    return not is_numeric and classify_time_values("", sample.to_pylist()) in ("day", "datetime")


def _count(cells: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def to_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return trimmed, NFKC-normalised strings, with null for a missing value."""
    cells = pc.utf8_trim_whitespace(pc.if_else(is_blank(values), None, values.cast(pa.string())))
    return pc.if_else(pc.is_in(cells, pa.array(["", "n/a", *PLACEHOLDERS])), None, pc.utf8_normalize(cells, "NFKC"))


def flatten_lists(values: pa.ChunkedArray, separators: str = "") -> tuple[IndexArray, pa.ChunkedArray]:
    """Return the row of each entry, and the entries. Lists may be nested, or be strings with `separators`."""
    rows = np.arange(len(values))
    values = split_cells(to_text(values), separators) if separators and not is_list(values.type) else values
    while is_list(values.type):
        rows = rows[np.asarray(pc.list_parent_indices(values))]
        values = pc.list_flatten(values)
    return rows, values


def parse_tags(values: pa.ChunkedArray, feature_type: str) -> tuple[IndexArray, pa.ChunkedArray]:
    """Return the row of each tag, and the tags. Letter case and an integer's `.0` are ignored."""
    rows, entries = flatten_lists(values, "|;," if feature_type == "list" else "")
    tags = pc.replace_substring_regex(pc.utf8_lower(to_text(entries)), r"^(-?\d+)[.,]0$", r"\1")
    return rows[np.asarray(tags.is_valid())], tags.drop_null()


def parse_measurements(values: pa.ChunkedArray, unit: str, problems: list[str]) -> tuple[NDArray[np.float64], str]:
    """Return the numbers, with NaN for missing and invalid cells, and their unit. A date becomes its Unix time."""
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        numbers = np.asarray(values.cast(pa.float64(), safe=False).fill_null(np.nan))
        return np.where(np.isfinite(numbers), numbers, np.nan), unit
    if _has_dates(cells := to_text(values)):
        is_date = pc.match_substring_regex(cells, "^({day}|{datetime})$".format(**TIME_PATTERNS))
        rows = np.flatnonzero(pc.and_not(is_date, pc.starts_with(cells, "0000")).fill_null(False))
        numbers = np.full(len(cells), np.nan)
        try:
            numbers[rows] = parse_times(cells.take(rows), None) if len(rows) else np.nan
        except InvalidValueError as error:
            raise InvalidValueError(rows[error.row], f"{error.problem} Write dates as 2024-01-31.") from None
    else:
        numbers, unit = _parse_quantities(cells, unit, problems)
    if len(invalid := cells.filter(~np.isfinite(numbers)).drop_null()):
        problem = f"{len(invalid):,} cells, such as {invalid[0].as_py()[:40]!r}, are read as missing"
        problems.append(f"{problem}: they are no number, or have another unit.")
    return np.where(np.isfinite(numbers), numbers, np.nan), unit


def _parse_quantities(cells: pa.ChunkedArray, unit: str, problems: list[str]) -> tuple[NDArray[np.float64], str]:
    """Parse numbers with `unit` (default: the most frequent) or without one. The majority sets the decimal mark."""
    with suppress(pa.ArrowInvalid):
        return np.asarray(cells.cast(pa.float64()).fill_null(np.nan)), unit
    prefixes, digits, suffixes = pc.extract_regex(cells, _QUANTITY).flatten()
    units = pc.utf8_lower(pc.binary_join_element_wise(prefixes, suffixes, ""))
    units = pc.replace_substring_regex(units, r"\Bs\b|,-|[\s.]", "")  # pounds equals pound
    names, counts = pc.value_counts(units.drop_null()).flatten()
    unit = unit or (names[int(np.argmax(counts))].as_py() if len(names) else "")
    is_comparable = pc.or_(pc.equal(units, unit), pc.match_substring_regex(units, "^$" if unit else r"^\p{Sc}?$"))
    digits = pc.if_else(is_comparable, digits, None)
    point, comma = (_parse_digits(digits, decimal, group) for decimal, group in (".,", ",."))
    votes = np.isfinite(point).sum() - np.isfinite(comma).sum()
    if votes == 0 and len(rows := np.flatnonzero(np.isfinite(point + comma) & (point != comma))):
        problems.append(f"the decimal mark is ambiguous. {cells[rows[0]].as_py()!r} is read as {point[rows[0]]:g}.")
    preferred, fallback = (point, comma) if votes >= 0 else (comma, point)
    return np.where(np.isnan(preferred), fallback, preferred), unit


def _parse_digits(digits: pa.ChunkedArray, decimal: str, group: str) -> NDArray[np.float64]:
    group = f"[{group}' ]"
    pattern = rf"^[-+]?([1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}|\d*)([{decimal}]\d+)?([eE].*)?$"
    valid = pc.replace_substring_regex(pc.if_else(pc.match_substring_regex(digits, pattern), digits, None), group, "")
    return np.asarray(pc.replace_substring(valid, decimal, ".").cast(pa.float64()).fill_null(np.nan))

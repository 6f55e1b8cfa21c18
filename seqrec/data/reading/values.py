"""Check and convert the columns of ids and of numbers."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...config.settings import normalize_event_type
from ..histories import IndexArray
from ..interactions import factorize_ids
from .tables import InvalidValueError, format_option, matches_all, reject_values

MAX_EVENT_TYPES = 256
NUMBER = r"^[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?$"
_SHORTENED = r"^\d([.,]\d{1,5})?E\+(09|[1-9]\d)$"  # how a spreadsheet shows, and then saves, a long number
PLACEHOLDERS = ["NA", "N/A", "#N/A", "<NA>", "NULL", "Null", "null", "\\N", "None", "NaN", "nan", "undefined"]


def is_blank(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.equal(values, "").fill_null(True) if values.type == pa.string() else pc.is_null(values, nan_is_null=True)


def find_missing_users(users: pa.ChunkedArray, policy: str) -> np.ndarray:
    """Return a mask of the rows without a user. Raise if there are any, unless `policy` is "drop"."""
    blank = np.asarray(is_blank(users))
    drop = format_option("missing_users", "drop")
    keep = format_option("missing_users", "keep")
    is_marker = np.asarray(pc.is_in(users, pa.array(PLACEHOLDERS))) if users.type == pa.string() else blank & False
    count = 0 if policy == "keep" else is_marker.sum()
    if count <= 3 or (20 * count < len(users) and count < np.bincount(factorize_ids(users.filter(~blank))[1]).max()):
        is_marker = np.zeros_like(blank)  # no more rows than a real user has
    if policy != "drop":
        reject_values(users, blank, f"the value is missing. To leave out the {blank.sum():,} such rows, pass {drop}.")
        reject_values(users, is_marker, f"{{}} is on {count:,} rows. For no user, pass {drop}; for an id, {keep}.")
    return blank | is_marker


def parse_ids(values: pa.ChunkedArray, notes: list[str], was_text: bool, is_mixed: bool) -> tuple[pa.Array, IndexArray]:
    """Return the distinct ids and each value's index into them. `is_mixed`: the values come from several files."""
    reject_values(values, is_blank(values), "the value is missing.")
    if pa.types.is_floating(values.type):  # pandas turns integers into floats when one was ever missing
        numbers = values.to_numpy()
        inexact = (numbers != np.rint(numbers)) | (np.abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1))
        reject_values(values, inexact, "{} is a floating-point number, not an exact id. Load it as text or integers.")
        values = values.cast(pa.int64())
    if pa.types.is_integer(values.type):
        ids, rows = factorize_ids(values)
        return ids.cast(pa.string() if was_text else pa.uint64() if ids.type == pa.uint64() else pa.int64()), rows
    if pa.types.is_decimal(values.type) or values.type == pa.uuid():
        values = pa.chunked_array([[str(value) for value in values.to_pylist()]])
    if values.type != pa.string():
        raise InvalidValueError(0, f"ids must be text or integers, not {values.type}.")
    ids, rows = factorize_ids(values)
    shortened = np.asarray(pc.match_substring_regex(ids, _SHORTENED))
    reject_values(values, shortened[rows], "{} is a long id that a spreadsheet has rounded. Export the column as text.")
    # pandas saves 12 as 12.0, but only in the files where an id is missing.
    if pc.any(pc.ends_with(ids, ".0")).as_py() and matches_all(ids, r"^-?\d{1,15}(\.0)" + "?" * is_mixed + "$"):
        notes.append(f"Ids such as {ids[-1].as_py()!r} are read without the .0 at their end.")
        ids, merged = factorize_ids(pc.replace_substring(ids, ".0", ""))
        rows = merged[rows]
    return ids, rows


def parse_event_types(values: pa.ChunkedArray) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sorted event type names, and each value's index into them, or -1 where it is missing."""
    spellings, rows = factorize_ids(pc.if_else(is_blank(values), "", values.cast(pa.string())))
    if len(spellings) > MAX_EVENT_TYPES:
        problem = f"there are {len(spellings):,} event types, and the maximum is {MAX_EVENT_TYPES}."
        raise InvalidValueError(0, f"{problem} Group them, or name another {format_option('kind_column')}.")
    normalized = [normalize_event_type(spelling) for spelling in spellings.to_pylist()]
    names = tuple(sorted(set(normalized) - {""}))
    return names, np.array([names.index(name) if name else -1 for name in normalized], np.int16)[rows]


def parse_numbers(values: pa.ChunkedArray) -> np.ndarray:
    """Return int64 if every value is an integer, else float64."""
    reject_values(values, is_blank(values), "the value is missing.")
    if values.type == pa.string():
        values = _parse_number_text(pc.utf8_trim_whitespace(values))
    if pa.types.is_integer(values.type) or pa.types.is_duration(values.type):
        return np.asarray(values.cast(pa.int64()))
    if not (pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
        raise InvalidValueError(0, f"expected numbers, not {values.type}.")
    numbers = np.asarray(values.cast(pa.float64()))
    reject_values(values, ~np.isfinite(numbers), "{} is not a finite number: the largest has 308 digits.")
    return numbers


def _parse_number_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.all(pc.ascii_is_decimal(values)).as_py():
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.int64())
    reject_values(values, pc.invert(pc.match_substring_regex(values, NUMBER)), "{} is not a number.")
    # One value such as 4,5 disambiguates 4,500, and one such as 1.365029107E+09 shows that none was rounded.
    for symbol, ambiguous, problem in (
        (",", r"^[-+]?[1-9]\d{0,2},\d{3}$", "the comma in {} could mark decimals or thousands. Write it with none."),
        ("E+", _SHORTENED, "{} is a long number that a spreadsheet has rounded. Export it with all its digits."),
    ):
        if matches_all(values.filter(is_flagged := pc.match_substring(values, symbol)), ambiguous):
            reject_values(values, is_flagged, problem)
    return pc.replace_substring(values, ",", ".").cast(pa.float64())

"""The common form of an opened source, Arrow helpers, and the readers' errors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from ...config.flags import get_flag
from ...errors import SeqrecError
from ..histories import compute_offsets
from ..interactions import Interactions

MAX_COLUMNS = 10_000
SAMPLE_ROWS = 100
ColumnBatch = tuple[Sequence[Any], Any]  # a chunk of the requested columns, and each row's line number


class DataFrameLike(Protocol):
    """A pandas or Polars frame, or an Arrow table or stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
TableSource = Paths | DataFrameLike | Mapping[Any, Any]
LogSource = TableSource | Interactions


@dataclass
class SourceTable:
    origin: str
    head: pa.Table  # the first rows of every column
    read: Callable[[list[int]], Iterable[ColumnBatch]]  # parses only the columns at these indices
    row_label: str = "line {}"
    notes: list[str] = field(default_factory=list)
    is_time_ordered: bool = False  # the format defines row order as time order
    hint: str = ""  # added to the error when a column is not found


class InvalidValueError(Exception):
    """An invalid value at index `row` of a column. The caller adds the file, the line and the column's name."""

    def __init__(self, row: int, problem: str, hint: str = "") -> None:
        self.row = row
        self.problem = problem
        self.hint = hint  # applies to logs only


def reject_values(values: pa.ChunkedArray, is_invalid: Any, problem: str, hint: str = "") -> None:
    """Raise for the first value where `is_invalid` is true. `{}` in `problem` stands for the value."""
    mask = is_invalid if isinstance(is_invalid, pa.ChunkedArray) else pa.array(is_invalid)
    if (row := pc.index(mask, True).as_py()) >= 0:
        raise InvalidValueError(row, problem.replace("{}", repr(values[row].as_py())[:80]), hint)


@contextmanager
def wrap_read_errors(origin: object) -> Iterator[None]:
    """Convert library errors, such as for a damaged file or an unknown encoding, to `SeqrecError`."""
    try:
        yield
    except SeqrecError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, RecursionError, MemoryError) as error:
        cause = {RecursionError: "it is nested over 100 levels deep", MemoryError: "it does not fit in memory"}
        raise SeqrecError(f"Cannot read {origin}: {cause.get(type(error), error)}") from error


def make_line_error(origin: str, line: int, problem: str) -> SeqrecError:
    return SeqrecError(f"{origin}, line {line}: {problem}")


def format_option(name: str, value: str = "") -> str:
    """Format an option's Python keyword and command-line flag for a message."""
    flag = get_flag(name)
    return f'{name}="{value}" ({flag} {value if value.isalnum() else repr(value)})' if value else f"{name}= ({flag})"


def matches_all(texts: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())


def contains(texts: Any, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, substring)).as_py())


def is_list(dtype: pa.DataType) -> bool:
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def get_list_lengths(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_value_length(lists).fill_null(0)


def decode_column(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode dictionaries, and cast every string type to `pa.string()`."""
    dtype = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return values.cast(pa.string() if dtype in (pa.large_string(), pa.string_view()) else dtype)


def flatten_fields(name: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Yield a nested column's fields, named with dots. A field inside a list stays a list."""
    if pa.types.is_struct(values.type):
        for child, inner in zip(values.type, values.flatten(), strict=True):
            yield from flatten_fields(f"{name}.{child.name}", inner)
    elif is_list(values.type):
        offsets = compute_offsets(get_list_lengths(values).to_numpy())
        for leaf, inner in flatten_fields(name, pc.list_flatten(values)):
            yield leaf, pa.chunked_array(pa.ListArray.from_arrays(offsets, inner.combine_chunks()))
    else:
        yield name, values


def get_text_sample(values: pa.ChunkedArray) -> list[str]:
    with suppress(pa.ArrowException):
        return (pc.list_flatten(values, True) if is_list(values.type) else values).cast(pa.string()).to_pylist()
    return []

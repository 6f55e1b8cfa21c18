"""The required columns of a source, concatenated over its files, with each row's file and line."""

import os
from bisect import bisect
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import SeqrecError
from .columns import MissingColumnError, RoleColumns, choose_columns
from .files import find_files, parse_partitions, skip_copies
from .sources import open_file
from .tables import (
    SAMPLE_ROWS,
    InvalidValueError,
    SourceTable,
    decode_column,
    flatten_fields,
    get_text_sample,
    is_list,
    wrap_read_errors,
)
from .typed import open_frame


class EventColumns(dict[str, pa.ChunkedArray]):
    """Role -> column. The column `line` is the line number plus the file's offset in `starts`."""

    def __init__(self, source: object, requested: RoleColumns, format: str | None, encoding: str | None) -> None:
        self.names = dict[str, str]()
        self.notes = list[str]()
        self.origins = list[tuple[str, str]]()
        self.starts = [0]
        self.is_reversed = False
        self.text_roles = set[str]()  # the roles whose source column is text
        entries = source if isinstance(source, list | tuple) else [source]
        is_frame = not all(isinstance(entry, str | os.PathLike) for entry in entries)
        batches = list(self._load(open_frame(source), requested, "")) if is_frame else []
        for path in [] if is_frame else skip_copies(find_files(entries), self.notes):
            with wrap_read_errors(path):
                if (table := open_file(path, requested, format, encoding)) and len(table.head):
                    batches += self._load(table, requested, "" if [path] == [*map(str, entries)] else path)
        if not (batches := [batch for batch in batches if len(batch["line"])]):
            raise SeqrecError(f"{'The table' if is_frame else ', '.join(map(str, entries))} is empty: it has no rows.")
        self.update({role: concatenate_columns([batch[role] for batch in batches]) for role in batches[0]})

    def _load(self, table: SourceTable, requested: RoleColumns, path: str) -> Iterator[dict[str, pa.ChunkedArray]]:
        """Each nested field is a column, and so is each directory in `path` that is named `key=value`."""
        head = table.head[:SAMPLE_ROWS]
        fields = [(i, *leaf) for i, name in enumerate(head.column_names) for leaf in flatten_fields(name, head[i])]
        partitions = parse_partitions(path)
        samples = [(name, get_text_sample(values)) for _, name, values in fields]
        samples += [(key, [text or ""]) for key, text in partitions.items() if key not in head.column_names]
        table.hint = " Or leave this file out, with a glob." if path else table.hint
        try:
            chosen = choose_columns(table, samples, {**requested, **self.names})
        except MissingColumnError as error:  # if earlier files have the column, this file is invalid
            raise (SeqrecError(str(error)) if self.names else error) from None
        names = {role: samples[index][0] for role, index in chosen.items()}
        if self.names and names.keys() != self.names.keys():
            raise SeqrecError(f"{table.origin} has a time column, and the files before it have none.")
        top_level = {index: head.field(index).name for index, name, _ in fields if name in names.values()}
        start = end = self.starts[-1]
        for columns, lines in table.read(list(top_level)):
            end = start + int(lines.max(initial=0)) + 1
            batch_columns = {
                key: pa.repeat(pa.scalar(text, pa.string()), len(lines)) for key, text in partitions.items()
            }
            for top, values in zip(top_level.values(), columns, strict=True):
                batch_columns.update(flatten_fields(top, pa.chunked_array(values)))
            self.text_roles |= {role for role, name in names.items() if batch_columns[name].type == pa.string()}
            batch = {role: _narrow_type(pa.chunked_array(batch_columns[name])) for role, name in names.items()}
            yield batch | {"line": pa.chunked_array(pa.array(lines + start, pa.uint32()))}
        self.names = names
        self.notes += table.notes
        self.is_time_ordered = table.is_time_ordered
        self.origins.append((table.origin, table.row_label))
        self.starts.append(end)

    def parse(self, role: str, parser: Callable[..., Any], *arguments: Any, keep: bool = False) -> Any:
        """Apply `parser` to a column, adding the file and line to errors. The column is freed unless `keep`."""
        pa.default_memory_pool().release_unused()  # NumPy cannot reuse what Arrow's pool keeps
        try:
            return parser(self[role] if keep else self.pop(role), *arguments)
        except InvalidValueError as error:
            file = bisect(self.starts, line := self["line"][error.row].as_py()) - 1
            origin, row_label = self.origins[file]
            where = f"{origin}, {row_label.format(line - self.starts[file])}: in column {self.names[role]!r}"
            raise SeqrecError(f"{where}, {error.problem}{error.hint}") from None


def _narrow_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast digit strings without leading zeros to integers, which are faster to process."""
    dtype = values.type
    values = decode_column(values)
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if dtype != pa.string() or not pc.all(pc.ascii_is_decimal(values)).as_py() or pc.min(values).as_py() < "1":
        return values
    digits = pc.max(pc.binary_length(values)).as_py()
    return values.cast(pa.int32() if digits < 10 else pa.int64() if digits < 19 else dtype)


def concatenate_columns(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    try:
        return pa.concat_tables((pa.table([part], ["values"]) for part in parts), promote_options="permissive")[0]
    except pa.ArrowException:  # numbers in one file and text in another
        text = pa.list_(pa.string()) if any(is_list(part.type) for part in parts) else pa.string()
        return pa.chunked_array(chunk for part in parts for chunk in part.cast(text).chunks)

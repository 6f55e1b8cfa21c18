"""Read an item table, and reduce it to one row per item."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...errors import SeqrecError
from ..histories import IndexArray, compute_offsets
from . import tables
from .columns import choose_columns, find_columns, normalize_name
from .events import concatenate_columns
from .files import find_files
from .item_columns import infer_type, parse_tags
from .sources import open_file
from .typed import open_frame, to_column
from .values import is_blank, parse_ids

_COLUMN_TYPES = ("category", "list", "number", "vector", "text", "skip")
_PROPERTY_NAME = "(property|attribute|feature|field|variable|key)(name|id)?|name|type"
Columns = dict[str, pa.ChunkedArray]


@dataclass(frozen=True)
class Items:
    """Distinct item `ids`, and `columns` with one value per id. `types` overrides their inferred feature types."""

    ids: pa.Array
    columns: Columns
    types: Mapping[str, str]
    notes: tuple[str, ...] = ()

    def get_column(self, name: str) -> pa.ChunkedArray:
        """Return the column `name`, or else one whose name differs only in case or punctuation."""
        if name in self.columns:
            return self.columns[name]
        for other, values in self.columns.items():
            if normalize_name(other) == normalize_name(name):
                return values
        raise SeqrecError(f"The model was trained with the item column {name!r}, and this item table has none.")


ItemSource = tables.TableSource | Items


def read_items(
    source: ItemSource,
    *,
    item_column: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Items:
    """Read a table of item features, for `Recommender.fit` or `partial_fit`.

    Args:
        source: A file, directory or glob, a list of them, a data frame, an Arrow table, or `{column: values}`.
        item_column: The column of item ids. Default: detected by name.
        columns: `{column: "category", "list", "number", "vector", "text" or "skip"}`. Default: inferred per column.
        encoding: The Python codec of text files. Default: detected.

    Returns:
        The distinct item ids and their columns.

    Raises:
        SeqrecError: The source is unreadable, empty or ambiguous, or `columns` has an unknown column or type.
    """
    if isinstance(source, Items):
        return source
    types = {str(name): str(value).lower() for name, value in (columns or {}).items()}
    for name in (name for name in types if types[name] not in _COLUMN_TYPES):
        raise SeqrecError(f"columns[{name!r}] must be one of {', '.join(_COLUMN_TYPES)}, not {types[name]!r}.")
    origin = source if isinstance(source, str | os.PathLike) else "the items"
    with tables.wrap_read_errors(origin):
        opened = [table for table in _open_tables(source, item_column, encoding) if table and len(table.head)]
        if not opened:
            raise SeqrecError(f"The item table is empty: there are no rows in {origin}.")
        notes = [note for table in opened for note in table.notes]
        files = [_concatenate_rows(list(_read_batches(table, item_column))) for table in opened]
        file_indices = np.repeat(np.arange(len(files)), [len(file[""]) for file in files])
        data = _concatenate_rows(files)
        for name in types.keys() - data.keys():
            raise SeqrecError(f"The item table has no column {name!r}. Its others are {list(data)[1:41]}.")
        data = {name: values for name, values in data.items() if types.get(name) != "skip"}
        if 0 < (is_missing := np.asarray(is_blank(data[""]))).sum() <= len(is_missing) / 100:
            notes.append(f"{is_missing.sum():,} rows of the item table have no item id, and are skipped.")
            data = {name: values.filter(~is_missing) for name, values in data.items()}
            file_indices = file_indices[~is_missing]
        try:
            ids, row_items = parse_ids(data.pop(""), notes, False, len(files) > 1)
        except tables.InvalidValueError as error:
            raise SeqrecError(f"{opened[0].origin}, row {error.row + 1}: of the item, {error.problem}") from None
        # A later file corrects an earlier one, so only the repeats within a file indicate the long format.
        is_long = np.count_nonzero(np.bincount(file_indices * len(ids) + row_items) > 1) > len(ids) / 10
        return Items(ids, _merge_rows(data, row_items, types, is_long, notes), types, tuple(dict.fromkeys(notes)))


def _open_tables(source: tables.TableSource, item: str | None, encoding: str | None) -> list[tables.SourceTable | None]:
    if isinstance(source, Mapping):
        listed = {str(name): list(x) if getattr(x, "ndim", 1) > 1 else x for name, x in source.items()}
        source = pa.table({name: to_column(values) for name, values in listed.items()})
    if not isinstance(source, str | os.PathLike | list | tuple):
        return [open_frame(source, "items")]
    roles = {"item": item or "id", "title": None, "feature": None}
    return [open_file(path, roles, None, encoding) for path in find_files(source)]


def _read_batches(table: tables.SourceTable, item_column: str | None) -> Iterator[Columns]:
    """Yield the ids under the name "", and each named column. Nested fields become separate columns."""
    names = table.head.column_names
    if len(names) > tables.MAX_COLUMNS:
        raise SeqrecError(f"{table.origin} has over {tables.MAX_COLUMNS:,} columns.")
    table.hint = " In Python, pass the table through read_items."
    id_index = choose_columns(table, [(name, []) for name in names], {"item": item_column})["item"]
    indices = {"": id_index}
    for index, name in enumerate(names):
        if index != id_index and name and not name.startswith("Unnamed: "):  # pandas saves its index without a name
            indices[f"{name} {index + 1}" if name in indices else name] = index
    for columns, _ in table.read(list(indices.values())):
        named = zip(indices, map(pa.chunked_array, columns), strict=True)
        yield {name: tables.decode_column(x) for column in named for name, x in tables.flatten_fields(*column)}


def _concatenate_rows(parts: list[Columns]) -> Columns:
    nulls = [pa.chunked_array([pa.nulls(len(part[""]))]) for part in parts]
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: concatenate_columns([x.get(name, nulls[i]) for i, x in enumerate(parts)]) for name in names}


def _merge_rows(data: Columns, owners: IndexArray, types: dict[str, str], is_long: bool, notes: list[str]) -> Columns:
    """Take each item's last row. If `is_long`, collect its tags, most frequent first. `owners` has each row's item."""
    last = np.zeros(owners.max() + 1, np.int64)
    np.maximum.at(last, owners, np.arange(len(owners)))
    merged = {name: values.take(last) for name, values in data.items()}
    if len(last) == len(owners):
        return merged
    names = [name for name in data if not merged[name].take(owners).equals(data[name])]  # these vary within an item
    keys = [name for name in names if re.fullmatch(_PROPERTY_NAME, normalize_name(name))]
    if is_long and keys and (values := [name for name in names if normalize_name(name).endswith("value")]):
        problem = f"The item table has one row per item and property, in the columns {keys[0]!r} and {values[0]!r}"
        raise SeqrecError(f"{problem}. Pivot it to one row per item and one column per property.")
    row_level = {names[index] for role in ("user", "time") for index in find_columns(names, role, None)} - types.keys()
    notes.append(f"{len(owners) - len(last):,} rows of the item table repeat an item. Its last row is used.")
    for name in (name for name in names if is_long or types.get(name) == "list"):
        if name in row_level:
            notes.append(f"The item column {name!r} is skipped: it differs between the rows of an item.")
            del merged[name]
        elif (feature_type := types.get(name) or infer_type(name, data[name])) in ("category", "list"):
            notes.append(f"The item column {name!r} is collected from all the rows of an item.")
            rows, tags = parse_tags(data[name], feature_type)
            pairs = pa.table([owners[rows], tags], ["item", "tag"]).group_by(["item", "tag"])
            pairs = pairs.aggregate([([], "count_all")])
            pairs = pairs.sort_by([("item", "ascending"), ("count_all", "descending"), ("tag", "ascending")])
            offsets = compute_offsets(np.bincount(pairs["item"], minlength=len(last)))
            merged[name] = pa.chunked_array([pa.ListArray.from_arrays(offsets, pairs["tag"].combine_chunks())])
    return merged

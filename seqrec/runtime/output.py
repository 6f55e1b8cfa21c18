"""Writes tables to the terminal and to files, and escapes users' text so that neither interprets it."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..errors import SeqrecError
from .files import write_atomically

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# Control characters, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_text(text: str) -> Text:
    """Return text that is never parsed as markup, with its control characters escaped."""
    return Text(_UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text))


def show_table(rows: list[dict[str, object]], title: str | None = None) -> None:
    table = Table(box=None, pad_edge=False)
    for name, example in rows[0].items() if rows else ():
        table.add_column(name, justify="left" if isinstance(example, str) else "right", overflow="fold")
    for row in rows:
        table.add_row(
            *(escape_text(f"{value:.4f}" if isinstance(value, float) else str(value)) for value in row.values())
        )
    console = Console()
    # Only a terminal's width is a reason to fold an id.
    console.width = console.width if console.is_terminal else 10_000
    if title:
        console.print(escape_text(title))
    console.print(table)


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise SeqrecError(f"The output file must end in .csv or .parquet, not {path.name!r}.")


def write_table(table: pa.Table, path: Path, *, escape_ids: bool = False) -> None:
    """In a CSV, prefix formulas with '. An id that is a formula is an error, unless `escape_ids` allows that."""
    check_output_path(path)
    if is_csv := path.suffix.lower() == ".csv":
        table = pa.table({name: _escape_formulas(name, table[name], escape_ids) for name in table.column_names})
    with write_atomically(path) as temporary:
        (pyarrow.csv.write_csv if is_csv else pyarrow.parquet.write_table)(table, temporary)


def _escape_formulas(name: str, column: pa.ChunkedArray, escape_ids: bool) -> pa.ChunkedArray:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_formula = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    if name.endswith("_id") and not escape_ids and len(formulas := column.filter(is_formula)):
        raise SeqrecError(
            f"A spreadsheet would run the {name} {formulas[0].as_py()!r} as a formula, so no CSV was written. Write a "
            ".parquet file, which keeps every id exactly, or pass --escape-ids to put ' before such ids."
        )
    return pc.if_else(is_formula, pc.binary_replace_slice(column, 0, 0, "'"), column)

"""Open a file as a table. The format is detected from the content, never from the name."""

import re
from functools import partial
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import SeqrecError
from .columns import RoleColumns, count_matching_roles
from .delimited import DelimitedReader
from .files import BlockReader, LineBlock, SourceFile
from .layout import find_layout, has_digits
from .tables import MAX_COLUMNS, SourceTable, format_option, make_line_error
from .typed import open_json_lines, open_parquet

_JSON_START = re.compile(rb"""(.*\n){0,3}\s*(\[\s*)?\{\s*u?["'][^"]""")
_NO_ID = re.compile(r"\d{1,4}[-/]\d\d?[-/]\d{2,4}([T ].*)?|\d+\.\d+|1\d{9}(\d{3})?")  # a date, a rating or a time


def open_file(origin: str, requested: RoleColumns, format: str | None, encoding: str | None) -> SourceTable | None:
    """Return None if the file is empty."""
    file = SourceFile(origin)
    if format == "parquet" or (format is None and file.start == b"PAR1"):
        return open_parquet(file)
    if file.start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise SeqrecError(f"{origin} is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
    blocks = partial(file.iter_blocks, file_encoding := str(encoding or file.detect_encoding()))
    if not (first := next((block for block in blocks() if re.search(rb'[^\s,;|"]', block[1])), None)):
        return None
    if re.search(rb"\0.?\0", first[1][:100]):
        raise SeqrecError(f"{origin} is not text, unless you name its {format_option('encoding')}, such as utf-16-le.")
    is_json = format == "jsonl" or (format is None and _JSON_START.match(first[1][:4096]))
    table = open_json_lines(origin, blocks) if is_json else _open_text(origin, first, blocks, requested, format)
    if file_encoding == "cp1252" and not encoding:
        table.notes.append(f"The text is read as Windows-1252. If that is wrong, pass {format_option('encoding')}.")
    return table


def _open_text(path: str, first: LineBlock, blocks: BlockReader, roles: RoleColumns, format: str | None) -> SourceTable:
    """Without a header, only conventional layouts are detected. Any other table gets numbered columns."""
    numbered = any(name and name.replace(",", "").isdigit() for name in roles.values())
    layout = find_layout(first, roles, headerless=numbered or format in ("pairs", "histories") or "title" in roles)
    names = layout.top[-1][1] if layout.top else []
    cells = [cell for _, row in layout.rows for cell in row]
    # With two kinds of separator, `1,a b` could be one item or two; and a date is no item.
    has_simple_cells = not any(re.search(r"[\s,;|]|^\d{4}-\d\d-\d\d(T|$)", cell) for cell in cells)
    is_spaced = has_simple_cells and not format and layout.separator in " \t" and not re.search(b'[,"]', first[1])
    if not numbered and (not names or (format == "histories" and not count_matching_roles(names, roles))):
        if "title" in roles:
            names = ["item", "title", *["other"] * (layout.width - 2)]
        elif layout.is_movielens and format in (None, "csv"):
            names = ["user", "item", "rating", "timestamp"]
        elif (is_spaced or format == "histories") and (table := _open_histories(path, blocks, not is_spaced)):
            return table
        elif format == "pairs" or (has_simple_cells and layout.width == 2):
            names = ["user", "item"]
    if layout.width > MAX_COLUMNS:
        hint = f"For histories, pass {format_option('format', 'histories')}."
        raise SeqrecError(f"{path} has over {MAX_COLUMNS:,} columns. {hint}")
    header = names or [str(number + 1) for number in range(layout.width)]
    columns = list(zip_longest(*(row for _, row in layout.rows), header, fillvalue=""))[: len(header)]
    head = pa.table([pa.array(column[:-1], pa.string()) for column in columns], header)
    table = SourceTable(path, head, DelimitedReader(path, blocks, layout, len(header)).read)
    for line, row in layout.top[:-1]:
        if len(row) == len(names) and all(row[:2]) and has_digits(row):
            raise make_line_error(path, line, f"this looks like data, but the header is on line {layout.top[-1][0]}.")
        table.notes = [f"The header is on line {layout.top[-1][0]}; the text above it is not read."]
    if names and not layout.top:
        table.notes = [f"There is no header: the columns are read as {', '.join(names)}."]
    # These formats would read any lines at all, so they are offered only where every cell could be an id.
    if not any(map(_NO_ID.fullmatch, cells)) and (not names or layout.separator == " " or len(names) == 2):
        pairs = format_option("format", "pairs")
        histories = format_option("format", "histories")
        table.hint = f" With no header, pass {pairs} if a line is a user and an item, or {histories} if a history."
    return table


def _open_histories(origin: str, blocks: BlockReader, is_explicit: bool) -> SourceTable | None:
    """Read a user and its items from each line. Unless `is_explicit`, return None if the file may be a table."""
    texts = pa.chunked_array([block.replace(b",", b" ").decode()[:-1]] for _, block in blocks())
    texts = pc.ascii_trim_whitespace(pc.list_flatten(pc.split_pattern(texts, "\n")))
    lines = np.flatnonzero(pc.not_equal(texts, "")) + 1
    fields = pc.ascii_split_whitespace(texts.take(lines - 1))
    users = pc.list_element(fields, 0)
    items = pc.list_slice(fields, 1)
    counts = pc.list_value_length(items).to_numpy()
    # Users are numbered as they first appear, so the first number that is not its row's is a repeat.
    user_indices = users.dictionary_encode().combine_chunks().indices.to_numpy()
    repeat = np.argmax(user_indices != np.arange(len(lines)))
    modal_count = np.bincount(counts).argmax()
    if not is_explicit and modal_count != 1 and (counts == modal_count).all() and (modal_count < 5 or repeat):
        return None
    if not counts[row := counts.argmin()]:
        raise make_line_error(origin, lines[row], f"{users[row].as_py()[:80]!r} has no item after it.")
    row = np.argmax(counts != modal_count)
    if not is_explicit and 2 * user_indices.max() < len(lines) - 1 and counts[row] != modal_count:
        raise make_line_error(origin, lines[row], f"expected {modal_count + 1} fields but found {counts[row] + 1}.")
    if repeat and (is_explicit or counts.max() > 1):
        problem = f"user {users[repeat].as_py()!r} is on line {lines[user_indices[repeat]]} too."
        hint = f"A history is one line. For a table, omit the format and pass {format_option('user_column', '1')}."
        raise make_line_error(origin, lines[repeat], f"{problem} {hint}")
    rows = pc.list_parent_indices(items)
    table = pa.table({"user": users.take(rows), "item": pc.list_flatten(items)})
    return SourceTable(origin, table, lambda keys: [(table.select(keys).columns, lines[rows])], is_time_ordered=True)

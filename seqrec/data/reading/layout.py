"""Detect a text table's separator and header from its first lines."""

import csv
import io
import re
from itertools import islice
from statistics import mode
from typing import NamedTuple

from .columns import RoleColumns, count_matching_roles
from .files import MAX_LINE_BYTES, LineBlock
from .tables import SAMPLE_ROWS

SEPARATORS = ("::", "\t", ";", "|", ",", " ")  # the later ones also occur inside values
TextRow = tuple[int, list[str]]  # a line's number and its cells, without those that trailing separators add


class TextLayout(NamedTuple):
    separator: str
    top: list[TextRow]  # any title, then the header; empty if there is no header
    rows: list[TextRow]  # the first rows below

    @property
    def width(self) -> int:
        return mode(len(cells) for _, cells in self.top[-1:] or self.rows)

    @property
    def is_movielens(self) -> bool:
        """Whether the rows are user, item, rating and Unix time."""
        matching = [row for row in self.rows if re.fullmatch(r"\d+ \d+ \d\d?([.,]\d+)? \d{9,13}", " ".join(row[1]))]
        return self.width == 4 and (self.separator == "::" or 2 * len(matching) >= len(self.rows))


def find_layout(block: LineBlock, requested: RoleColumns, *, headerless: bool) -> TextLayout:
    """The header is the line that names most roles. With `headerless`, only such a line counts as one."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))  # the module has only this global setting
    numbered = enumerate(map(bytes.decode, io.BytesIO(block[1])), block[0])
    lines = list(islice(((number, line) for number, line in numbered if line.strip(' \t\n\f\v,;|"')), SAMPLE_ROWS))
    splits = {separator: [(number, _split_line(line, separator)) for number, line in lines] for separator in SEPARATORS}
    headers = [
        (separator != " ", role_count, -index, separator)
        for separator, rows in splits.items()
        if _is_mostly_split(rows[-3:])
        for index, (_, cells) in enumerate(rows)
        if len(cells) > 1 and (role_count := count_matching_roles(cells[:500], requested)) > 1
    ]
    if headers:
        _, _, negated_index, separator = max(headers)
        return TextLayout(separator, splits[separator][: 1 - negated_index], splits[separator][1 - negated_index :])
    separator = next((separator for separator, rows in splits.items() if _is_mostly_split(rows)), " ")
    layout = TextLayout(separator, [], rows := splits[separator])
    for count, (_, cells) in enumerate([] if "user" in requested else rows[:10], 1):  # an item table needs one role
        if not has_digits(cells) and count_matching_roles(cells, {"item": requested["item"]}):
            return TextLayout(separator, rows[:count], rows[count:])
    first = rows[0][1]
    is_data = has_digits(first) and not _has_header_cell(rows, 1)
    is_data = is_data or (headerless and not count_matching_roles(first, requested))
    # A title above MovieLens's rows is not a header: it is rejected as an invalid row.
    if (is_data and not _has_header_cell(rows, 0)) or (layout.is_movielens and len(first) < 4):
        return layout
    # Unknown names: the caller's error lists them, so skip any title up to the first complete row.
    index = [len(cells) for _, cells in rows].index(layout.width)
    start = 1 if has_digits(rows[index][1]) else index + 1
    return TextLayout(separator, rows[:start], rows[start:])


def has_digits(cells: list[str]) -> bool:
    """Column names seldom have digits; a row of data nearly always does."""
    return bool(re.search(r"\d", "".join(cells)))


def _split_line(line: str, separator: str) -> list[str]:
    line = line.rstrip(f" \n{separator}")
    rows = [line.split("::")] if separator == "::" else csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for row in rows for cell in row]


def _is_mostly_split(rows: list[TextRow]) -> bool:
    return 2 * sum(len(cells) > 1 for _, cells in rows) >= len(rows)


def _has_header_cell(rows: list[TextRow], index: int) -> bool:
    """Whether a column starts with a word but continues with numbers or codes, as under a header."""
    column = [cells[index] for _, cells in rows if len(cells) > index]
    numeric_levels = [bool(re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell)) + has_digits([cell]) for cell in column]
    return len(numeric_levels) > 1 and numeric_levels[0] < min(numeric_levels[1:])

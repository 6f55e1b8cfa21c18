"""Text tables: CSV with any common separator, RecBole's atomic files and MovieLens's."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import SeqrecError
from .files import BlockReader, LineBlock
from .layout import TextLayout, TextRow
from .tables import ColumnBatch, make_line_error, matches_all, open_buffer


class DelimitedReader:
    """Arrow parses blocks with one complete row per line. `csv` parses the others, and tracks each row's line."""

    def __init__(self, origin: str, blocks: BlockReader, layout: TextLayout, width: int) -> None:
        self._origin = origin
        self._blocks = blocks
        self._layout = layout
        self._width = width
        self._separator = layout.separator.replace("::", "\x1f")  # parsers take one character
        self._quoting = layout.separator != "::"
        if self._separator == "\t" and any(b'"' in block for _, block in blocks()):
            try:
                sum(1 for _ in self.read([0]))
            except SeqrecError:  # many programs write TSV without escaping quotation marks
                self._quoting = False

    def read(self, indices: list[int]) -> Iterator[ColumnBatch]:
        blocks = self._iter_data_blocks()
        trailing_separator = f"{self._separator}\n".encode()
        for line, block in blocks:
            lines = line + np.arange(block.count(b"\n"))
            columns = self._parse_regular_block(block, indices)
            columns = columns or self._parse_regular_block(block.replace(trailing_separator, b"\n"), indices)
            if columns and len(columns[0]) == len(lines):
                yield columns, lines
                continue
            rows = self._iter_rows(line, chain([block], (later for _, later in blocks)), len(lines))
            while batch := list(islice(rows, 2_000)):
                texts = [pa.array([cells[index].strip() for _, cells in batch]) for index in indices]
                yield texts, np.array([number for number, _ in batch])

    def _iter_data_blocks(self) -> Iterator[LineBlock]:
        start = self._layout.top[-1][0] + 1 if self._layout.top else 1
        header = b""
        for line, block in self._blocks():
            if top := list(islice(io.BytesIO(block), max(start - line, 0))):
                line = start
                block = block[sum(map(len, top)) :]
                header = top[-1]
            if header and (offset := (b"\n" + block).find(b"\n" + header)) >= 0:
                line += block.count(b"\n", 0, offset)
                raise make_line_error(self._origin, line, "the header is repeated. Remove it.")
            yield line, block.replace(b"::", b"\x1f") if self._layout.separator == "::" else block

    def _parse_regular_block(self, block: bytes, indices: list[int]) -> list[pa.ChunkedArray] | None:
        # Arrow does not check that a field which opens with a quotation mark ends with one.
        delimiters = f"\\x{ord(self._separator):02x}\\n"
        well_quoted = f'^(?:(?:"(?:[^"]|"")*"| *(?:[^" {delimiters}][^{delimiters}]*)?)[{delimiters}])*$'
        if self._quoting and b'"' in block and not matches_all(pa.array([block]), well_quoted):
            return None
        needed = dict.fromkeys(map(str, indices), pa.string())
        try:
            table = pyarrow.csv.read_csv(
                open_buffer(block),
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(self._width)))),
                pyarrow.csv.ParseOptions(delimiter=self._separator, quote_char=self._quoting and '"'),
                pyarrow.csv.ConvertOptions(include_columns=list(needed), column_types=needed),
            )
        except pa.ArrowInvalid:
            return None
        padded = not block.isascii() or b" " in block or (self._separator != "\t" and b"\t" in block)
        columns = [pc.utf8_trim_whitespace(column) if padded else column for column in table.columns]
        return None if all(pc.any(pc.equal(column, "")).as_py() for column in columns) else columns  # an empty row?

    def _iter_rows(self, first_line: int, blocks: Iterator[bytes], line_count: int) -> Iterator[TextRow]:
        """Yield the rows that are not empty. Stop after `line_count` lines, unless a row continues past them."""
        padding = re.compile(f'("[^"\n]*")(?: +(?=[{self._separator}\n]))?')  # strict mode rejects spaces there
        texts = (padding.sub(r"\1", text) if '" ' in text else text for text in map(bytes.decode, blocks))
        lines = chain.from_iterable(map(io.StringIO, texts))
        quote = '"' if self._quoting else None
        reader = csv.reader(lines, delimiter=self._separator, quotechar=quote, skipinitialspace=True, strict=True)
        line = first_line
        width = self._width
        try:
            while reader.line_num != line_count and (cells := next(reader, None)) is not None:
                if "".join(cells).strip():
                    if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                        raise make_line_error(self._origin, line, f"expected {width} fields but found {len(cells)}.")
                    yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            raise make_line_error(self._origin, line, f"a quoted field is not closed properly ({error}).") from error

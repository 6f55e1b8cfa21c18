"""Sources with typed columns: data frames, Parquet and JSON Lines."""

import ast
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from ...errors import SeqrecError
from .files import BLOCK_BYTES, BlockReader, SourceFile, check_expansion
from .tables import SAMPLE_ROWS, ColumnBatch, SourceTable, make_line_error

_ROW = "row {} (counting from 0)"


def open_frame(frame: Any, description: str = "a log") -> SourceTable:
    """pandas and Polars are detected by their attributes, so neither is imported."""
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        head = pa.table([to_column(values) for _, values in frame.head(SAMPLE_ROWS).items()], [*map(str, frame)])
        rows = np.arange(len(frame))
        return SourceTable("The frame", head, lambda keys: [([to_column(frame.iloc[:, i]) for i in keys], rows)], _ROW)
    if hasattr(frame, "collect_schema") and hasattr(frame, "lazy"):
        frame = frame.lazy().collect().to_arrow()
    if not hasattr(frame, "__arrow_c_stream__"):
        sources = "a path or a list of paths, a data set's name, a data frame, an Arrow table, or a dict of lists"
        raise SeqrecError(f"Cannot read {description} from a {type(frame).__name__}. Pass {sources}.")
    table = pa.table(frame)
    return SourceTable("The table", table, lambda keys: [(table.select(keys).columns, np.arange(len(table)))], _ROW)


def open_parquet(file: SourceFile) -> SourceTable:
    stream = pa.PythonFile(io.BytesIO(b"".join(file.iter_chunks(BLOCK_BYTES))) if file.codec else file.open_stored())
    parquet = pyarrow.parquet.ParquetFile(stream)
    check_expansion(file.origin, parquet.metadata.num_rows, stream.size())
    head = pa.Table.from_batches(islice(parquet.iter_batches(SAMPLE_ROWS), 1), parquet.schema_arrow)

    def read(indices: list[int]) -> Iterator[ColumnBatch]:
        names = head.select(indices).column_names
        for number, batch in enumerate(parquet.iter_batches(1 << 20, columns=list(set(names)))):
            yield batch.select(names).columns, (number << 20) + np.arange(len(batch))

    return SourceTable(file.origin, head, read, _ROW)


def open_json_lines(origin: str, blocks: BlockReader) -> SourceTable:
    if next(blocks())[1].lstrip().startswith(b"["):
        raise SeqrecError(f"{origin} is one JSON array. Save it as JSON Lines: one object per line, with no brackets.")
    records = list(islice((record for block in blocks() for _, record in _parse_records(origin, *block)), 1000))
    head = pa.table({key: to_column([record.get(key) for record in records]) for key in dict.fromkeys(chain(*records))})

    def read(indices: list[int]) -> Iterator[ColumnBatch]:
        names = head.select(indices).column_names
        # Left to infer types, Arrow turns long integers into floats and ids that look like dates into times.
        options = pyarrow.json.ParseOptions(head.select(set(names)).schema, unexpected_field_behavior="ignore")
        for line, block in blocks():
            try:
                table = pyarrow.json.read_json(pa.BufferReader(block), parse_options=options)
            except pa.ArrowException:  # an invalid line, which the fallback reports, or a field that changes type
                table = []
            if len(table) == block.count(b"\n"):
                yield table.select(names).columns, line + np.arange(len(table))
            elif rows := {number: [*map(record.get, names)] for number, record in _parse_records(origin, line, block)}:
                yield [to_column(values) for values in zip(*rows.values(), strict=True)], np.array(list(rows))

    return SourceTable(origin, head, read)


def _parse_records(origin: str, first_line: int, block: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.BytesIO(block), first_line):
        try:
            record = line.strip() and parse_literal(line)
        except json.JSONDecodeError as error:
            record = f"{error.msg}, at character {error.pos + 1}"
        except (ValueError, RecursionError):
            record = "at most 100 levels deep, with numbers of at most 4,300 digits"
        if isinstance(record, dict):
            yield number, record
        elif record != b"":
            raise make_line_error(origin, number, f"JSON Lines needs one JSON object per line ({str(record)[:80]}).")


def parse_literal(text: bytes) -> Any:
    """Parse JSON, or else a Python literal, which is how Amazon's and Steam's files store records."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(text.decode().strip())))  # keeps only JSON's types
        raise


def to_column(values: Any) -> pa.ChunkedArray:
    """Convert Python or pandas values to Arrow. A mix of numbers and text becomes text."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.chunked_array(pa.array(values, from_pandas=True))
    with suppress(pa.ArrowException, TypeError):  # the mix may be inside lists or objects
        return pa.chunked_array([json.loads(json.dumps(list(values)), parse_int=str, parse_float=str)])
    texts = [None if value is None or str(value) in ("nan", "<NA>", "NaT") else str(value) for value in values]
    return pa.chunked_array([texts], pa.string())

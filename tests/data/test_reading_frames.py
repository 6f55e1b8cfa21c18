from datetime import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError

LARGE_ID = 2**62 + 1
COLUMNS = {
    "UserId": [LARGE_ID, 2, LARGE_ID],
    "item_id": ["007", " NA", "7"],
    "timestamp": [datetime(2024, 1, 3), datetime(2024, 1, 2), datetime(2024, 1, 1)],
}
HISTORIES = {2: [" NA"], LARGE_ID: ["7", "007"]}
FRAMES = {
    "dict": COLUMNS,
    "arrow": pa.table(COLUMNS),
    "arrow batch": pa.record_batch(COLUMNS),
    "pandas": pd.DataFrame(COLUMNS).assign(other=[object(), 1, "x"]),
    "pandas index": pd.DataFrame(COLUMNS).set_index("UserId"),
    "pandas categories": pd.DataFrame(COLUMNS).astype({"item_id": pd.CategoricalDtype(["x", "7", " NA", "007"])}),
    "polars": pl.DataFrame(COLUMNS),
    "polars lazy categories": pl.LazyFrame(COLUMNS).cast({"item_id": pl.Categorical}),
}


@pytest.mark.parametrize("name", FRAMES)
def test_frames_keep_their_ids_and_types(name):
    log = read_interactions(FRAMES[name])
    assert log.histories() == HISTORIES
    assert (log.user_ids.type, log.item_ids.type, log.num_items) == (pa.int64(), pa.string(), 3)


def test_parquet_keeps_ids(tmp_path):
    pyarrow.parquet.write_table(pa.table(COLUMNS), tmp_path / "log", row_group_size=2)
    assert read_interactions(tmp_path / "log").histories() == HISTORIES


def test_integral_floats_and_mixed_ids_are_converted():
    frame = pd.DataFrame({0: [1.0, 1.0], 1: [5, "a"]})
    log = read_interactions(frame, user_column=0, item_column=1)
    assert log.histories() == {1: ["5", "a"]}
    assert log.user_ids.type == pa.int64()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([1, None], "row 1 .*'item', the value is missing"),
        (["a", None], "row 1 .*the value is missing"),
        ([1, 2.5], "row 1 .*2.5 is a floating-point number"),
        ([1.0, 2.0**60], "row 1 .*not an exact id"),
        ([True, False], "ids must be text or integers"),
    ],
)
def test_invalid_ids_are_rejected(items, message):
    with pytest.raises(SeqrecError, match=message):
        read_interactions(pd.DataFrame({"user": [1, 2], "item": items}))


def test_non_table_sources_are_read_or_rejected():
    log = read_interactions({"user": ["a", "b"]})
    assert log.histories() == {"user": ["a", "b"]}
    assert read_interactions(log) is log
    with pytest.raises(SeqrecError, match="Cannot read a log from a list"):
        read_interactions([1, 2])

"""Histories stored in single cells."""

import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError

HISTORIES = {"1": ["11", "12", "13", "14"], "2": ["12", "11"]}
RECBOLE = "session_id:token\titem_id_list:token_seq\titem_id:token\n"
SESSIONS = [
    {"session": 1, "events": [{"aid": 8, "ts": 20, "type": "cart"}, {"aid": 7, "ts": 10, "type": "click"}]},
    {"session": 2, "events": []},
    {"session": 3, "events": [{"aid": 9, "ts": 5, "type": "click"}]},
]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (RECBOLE + "1\t11 12 13\t14\n2\t12\t11\n", {}),
        (RECBOLE + "1\t\t11\n2\t12\t11\n1\t11\t12\n1\t11 12\t13\n1\t12 13\t14\n", {}),
        ("user,item_id,item_id_list,timestamp,timestamp_list\n1,14,12 11 13,4,2 1 3\n2,11,12,6,5\n", {}),
        ("user,items\n1,11 12 13 14\n2,12 11\n", {}),
        ("user,item\n1,11 12 13 14\n2,12 11\n", {}),
        ("user,clicks\n1,11|12|13|14\n2,12|11\n", {"item_column": "clicks"}),
        ('user,history\n1,"[11, 12, 13, 14]"\n2,"[12, 11]"\n3,[]\n', {}),
        ("user,prev\n1,['11' '12' '13' '14']\n2,['12' '11']\n", {"item_column": "prev"}),
        ("user,items,timestamps\n1,12 11 13 14,2 1 3 4\n2,12 11,1 2\n", {}),
        ("user,items,date\n1,13 14,2024-01-02\n1,11 12,2024-01-01\n2,12 11,2024-01-03\n", {}),
        ("user,item\n1,11 12\n1,13 14\n2,12 11\n", {"format": "histories"}),
        ("1\t11,12,13,14\n2\t12,11\n", {"user_column": 1, "item_column": 2}),
    ],
)
def test_text_cells_are_split_into_histories(read, content, options):
    assert read(content, **options).histories() == HISTORIES


@pytest.mark.parametrize("items", [["Toy Story 2", "Heat"], ["102 345 67", "102 345 68"], ["[REC]", "Up"]])
def test_ids_with_spaces_are_not_split(read, items):
    assert read(f"user,item\na,{items[0]}\na,{items[1]}\n").histories() == {"a": items}
    assert read(f"user,items\na,{items[0]}\n", item_column="items", format="csv").histories() == {"a": items[:1]}


def test_item_count_column_is_rejected(read):
    with pytest.raises(SeqrecError, match="'items' holds no lists"):
        read("user,items,url\na,3,x\nb,1,y\n")
    assert read("u1 a|1|2 b\n", format="histories").histories() == {"u1": ["a|1|2", "b"]}


def test_recbole_discontinuous_rows_are_rejected(read):
    content = RECBOLE + "1\t11 12\t13\n1\t11\t12\n"
    with pytest.raises(SeqrecError, match=r"line 3: .*does not continue.*--item-column"):
        read(content)
    assert read(content, item_column="item_id").histories() == {"1": ["13", "12"]}


@pytest.mark.parametrize("frame", [pa.table, pd.DataFrame, pl.DataFrame])
def test_list_columns_are_expanded(frame):
    log = read_interactions(frame({"user": [1, 2], "item_ids": [[8, 7], [9]], "ts": [[2, 1], [1]]}))
    assert (log.histories(), log.times.tolist()) == ({1: [7, 8], 2: [9]}, [1, 2, 1])


def test_lists_of_unequal_length_are_rejected():
    with pytest.raises(SeqrecError, match=r"row 1 .*'ts', \[1, 2\] is not as long as"):
        read_interactions({"user": [1, 2], "items": [[8], [9]], "ts": [[1], [1, 2]]})


def test_nested_events_are_expanded(read, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(SESSIONS), tmp_path / "nested")
    lines = "\n".join(map(json.dumps, SESSIONS))
    for log in (
        read(lines),
        read(lines.replace("\n", "\n\n"), item_column="events.aid", time_column="events.ts"),
        read_interactions(tmp_path / "nested"),
        read_interactions(pd.DataFrame(SESSIONS)),
    ):
        assert (log.histories(), log.times.tolist()) == ({1: [7, 8], 3: [9]}, [10, 20, 5])
    assert read('{"user": {"id": 1, "name": "x"}, "item": {"id": 5}}').histories() == {1: [5]}
    assert read(lines.replace('"aid": 9', '"aid": "x"')).histories() == {1: ["7", "8"], 3: ["x"]}
    with pytest.raises(SeqrecError, match=r"line 3: in column 'events.aid', the value is missing"):
        read(lines.replace('"aid": 9, ', ""))

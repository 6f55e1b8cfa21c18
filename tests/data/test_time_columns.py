"""Which columns order the events, and newest-first files."""

from datetime import UTC, date, datetime, time

import numpy as np
import pyarrow as pa
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError

DATETIMES = [datetime(2022, 4, 13, 21), datetime(2022, 4, 13, 8), datetime(2022, 4, 14, 7), datetime(2022, 4, 12, 23)]
MICROSECONDS = sorted(int(instant.replace(tzinfo=UTC).timestamp()) * 10**6 for instant in DATETIMES)
HISTORIES = {"u": ["3", "1", "0", "2"]}


def format_log(names, pattern):
    rows = [f"u,{item},{instant.strftime(pattern)}" for item, instant in enumerate(DATETIMES)]
    return "\n".join([f"user,item,{names}", *rows])


@pytest.mark.parametrize(
    ("names", "pattern", "named"),
    [
        ("order_date,order_time", "%Y-%m-%d,%H:%M:%S", None),
        ("InvoiceTime,InvoiceDate", "%I:%M %p,%m/%d/%Y", None),
        ("date,time", "%Y%m%d,%H:%M", None),
        ("Date,Timestamp", "%Y-%m-%d 00:00:00,%H:%M:%S", None),
        ("date,datetime", "%Y-%m-%d,%Y-%m-%d %H:%M", None),
        ("date,hour,minute", "%d.%m.%Y,%H,%M", "date, hour, minute"),
        ("day,month,year,hour", "%d,%m,%Y,%H", ["day", "month", "year", "hour"]),
        ("Tag,Zeit", "%d.%m.%Y,%H:%M", ("Tag", "Zeit")),
    ],
)
def test_time_columns_are_combined(read, names, pattern, named):
    log = read(format_log(names, pattern), time_column=named)
    assert (log.histories(), log.times.tolist()) == (HISTORIES, MICROSECONDS)


def test_typed_date_and_time_are_combined():
    frame = {"user": [1, 1], "item": [7, 8], "date": [date(2024, 1, 1)] * 2, "time": [time(21), time(8, 0, 1)]}
    assert read_interactions(frame).histories() == {1: [8, 7]}


def test_unix_time_overrides_date(read):
    rows = "1,a,20220408,1100,1649475963278,900\n1,b,20220408,900,1649468000000,20\n"
    log = read("user_id,video_id,date,hourmin,time_ms,play_time_ms\n" + rows)
    assert (log.histories(), log.times.tolist()) == ({"1": ["b", "a"]}, [1649468000000, 1649475963278])


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("date,hour", "%Y-%m-%d,%H"),
        ("order_date,order_time", "%Y-%m-%d,%H%M%S"),
        ("order_date,ship_time", "%Y-%m-%d,%H:%M"),
        ("date,x", "%Y-%m-%d,%H:%M"),
        ("day,time", "%j,%H%M"),
        ("year,month,day,hour", "%Y,%m,%d,%H"),
        ("timestamp,millis", "1650000000,%d%H"),
        ("x,y", "%Y%m%d,%H:%M"),
    ],
)
def test_partial_time_requires_time_column(read, names, pattern):
    with pytest.raises(SeqrecError, match=r"may hold the time.*--time-column.*with commas"):
        read(format_log(names, pattern))
    assert read(format_log(names, pattern), time_column=names).histories() == HISTORIES


def test_redundant_time_columns_are_ignored(read):
    content = format_log(
        "timestamp,date,hour,updated_at,order_id", "%Y-%m-%d %H:%M,%Y-%m-%d,%H,2024-01-01 10:00,1650000001"
    )
    assert read(content).histories() == HISTORIES
    assert read(format_log("date,year,ship_date,order_id", "%Y-%m-%d,%Y,2024-01-01,1650000001")).num_events == 4


def test_counter_is_not_rejected_as_mixed_units():
    times = np.random.default_rng(0).integers(0, 10**12, 2000)
    log = read_interactions({"user": np.zeros(2000, int), "item": times, "time": times})
    assert log.histories() == {0: sorted(times)}


EPISODES = [(user, f"e{7 * n % 11}", f"2024-01-{1 + user % 3 + n // 4:02}") for user in range(30) for n in range(11)]


@pytest.mark.parametrize(
    "arrange", [list, lambda rows: sorted(rows, key=lambda row: row[2])], ids=["by user", "by day"]
)
def test_newest_first_file_reverses_ties(arrange):
    rows = [dict(zip(["user", "item", "date"], row, strict=True)) for row in arrange(EPISODES)]
    forwards, backwards = (read_interactions(pa.Table.from_pylist(table)) for table in (rows, rows[::-1]))
    assert (
        forwards.histories() == backwards.histories() == {u: [f"e{7 * n % 11}" for n in range(11)] for u in range(30)}
    )
    assert forwards.notes == () and "from new to old" in backwards.notes[0]


def test_direction_is_detected_per_file(tmp_path):
    (tmp_path / "1.csv").write_text("user,item,time\nu,c,2\nu,b,1\nu,a,1\n")
    (tmp_path / "2.csv").write_text("user,item,time\nu,d,3\nu,e,3\nu,f,4\n")
    assert read_interactions(tmp_path).histories() == {"u": list("abcdef")}


def test_row_reversal_keeps_basket_order():
    baskets = {"user": [1, 1, 1], "items": [[5, 6], [3, 4], [1, 2]], "time": [2, 1, 1]}
    assert read_interactions(baskets).histories() == {1: [1, 2, 3, 4, 5, 6]}
    assert read_interactions({"user": [1], "items": [[3, 2, 1]], "time": [[2, 1, 1]]}).histories() == {1: [1, 2, 3]}


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("PAID", "%Y-%m-%d %H:%M"),
        ("x", "%a %b %d %H:%M:%S +0000 %Y"),
        ("x", "%a %b %d %H:%M:%S %Y"),
        ("x", "%d %b %y %H:%M"),
        ("x", "%d. %B %Y %H:%M"),
        ("x", "%b. %d %Y at %I:%M %p"),
        ("x", "%b-%d-%Y %H:%M"),
        ("x", "%Y%m%d%H%M%S"),
        ("x", "%Y%m%dT%H%M%SZ"),
        ("x", "%Y年%m月%d日 %H:%M"),
    ],
)
def test_date_column_is_detected_by_its_values(read, name, pattern):
    with pytest.raises(SeqrecError, match=f"'{name}' may hold the time"):
        read(format_log(name, pattern))
    assert read(format_log(name, pattern), time_column=name).histories() == HISTORIES


def test_unpadded_dates_are_detected_but_versions_are_not(read):
    with pytest.raises(SeqrecError, match="'x' may hold the time"):
        read("user,item,x\nu,a,2024/1/9\nu,b,2024/1/5\n")
    assert read("user,item,x\nu,a,1.2.9\nu,b,1.2.5\n").histories() == {"u": ["a", "b"]}

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError

DATETIMES = [datetime(2023, 12, 31, 0, 5), datetime(2024, 1, 2, 12, 30), datetime(2024, 2, 1, 18, 0)]
MICROSECONDS = [int(instant.replace(tzinfo=UTC).timestamp()) * 10**6 for instant in DATETIMES]


def read_times(times, **options):
    table = pa.table({"user": [1] * len(times), "item": range(len(times)), "time": times})
    return read_interactions(table, **options)


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y-%m-%d %H:%M:%S.%f",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%d.%m.%Y, %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %H:%M",
        "%d-%b-%y %H:%M",
        "%B %d, %Y %I:%M%p",
        "%a, %d %b %Y %H:%M:%S +0000",
        "%A, %d.%m.%Y %H:%M",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%Y%m%d %H:%M",
    ],
)
def test_date_formats_are_parsed(pattern):
    log = read_times([instant.strftime(pattern) for instant in reversed(DATETIMES)])
    assert log.times.tolist() == MICROSECONDS
    assert log.histories() == {1: [2, 1, 0]}


@pytest.mark.parametrize(
    "times",
    [
        ["1700000000", "999999999"],
        ["1700000000001", "1700000000000"],
        ["1700000000000000001", "1700000000000000000"],
        ["1.700000001E+09", "1.7E+09"],
        ["45306,5", "45306,25"],
        ["20240201", "20240131"],
        ["2024-01-01T10:00:00+00:00", "2024-01-01T11:00:00+02:00"],
        ["13/01/2024 09:00 -05:00", "13/01/2024 10:00 +00:00"],
        ["1/13/2024 0:01", "1/13/2024"],
        ["1/13/2024 0:00:00.5", "1/13/2024 0:00:00.25"],
        ["13 Jan 2024 09:00 UTC+1", "13 Jan 2024 10:00 UTC+3"],
        pa.array([2.5, 1], pa.float32()),
        pa.array([2, 1], pa.duration("s")),
        pa.array([2, 1], pa.date32()),
        pa.array([2000, 1000], pa.timestamp("ns", "Asia/Tokyo")),
    ],
)
def test_times_sort_ascending(times):
    assert read_times(times).histories() == {1: [1, 0]}


def test_day_and_month_are_never_guessed():
    times = ["01/02/2024 10:00", "02/01/2024 10:00"]
    with pytest.raises(SeqrecError, match=r"'01/02/2024 10:00' could start with the day or the month.*%d/%m/%Y %H:%M"):
        read_times(times)
    assert read_times(times, time_format="%d/%m/%Y %H:%M").histories() == {1: [1, 0]}
    assert read_times(times, time_format="%m/%d/%Y %H:%M").histories() == {1: [0, 1]}


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["15/01/24", "16/02/23"], {}, "the day or the year"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], {}, "row 2 .*'01/15/2024' is not a date"),
        (["2024-02-28", "2024-02-31"], {}, "row 1 .*'2024-02-31' is not a date"),
        (["2024-02-28 10:00", "2024-02-28 25:00"], {}, "row 1 .* is not a date"),
        (["10:30", "11:00"], {}, "row 0 .* is not a date"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], {}, "row 1 .*time zone"),
        ([1700000000, 1700000001000, 1700000002], {}, "row 1 .*is in another unit"),
        ([0, 1700000000, 1700000001000, 1700000002], {}, "row 2 .*is in another unit"),
        ([1700000000000, 1700000001000000, 1700000002000], {}, "row 1 .*is in another unit"),
        (np.array([1700000000, 1700000900], np.float32), {}, "float32 has rounded"),
        (np.arange(1.7e9, 1.7e9 + 9000, 100).astype(np.float32).astype(float), {}, "float32 has rounded"),
        (["1", "9" * 5000], {}, "row 1 .*not a finite number"),
        (["1 Jan 2024 10:00 EST", "2 Jan 2024 10:00 EST"], {}, "row 0 .* is not a date"),
        (["5 January", "6 January"], {}, "row 0 .* is not a date"),
        (["1.70001E+12", "1.7E+12"], {}, "a spreadsheet has rounded"),
        (["45,306", "999"], {}, "decimals or thousands"),
        (["31012024", "01022024"], {}, "ends in its year"),
        ([1.0, float("nan")], {}, "row 1 .*missing"),
        (["28/02/2024", "31/02/2024"], {"time_format": "%d/%m/%Y"}, "row 1 .*does not fit the time format"),
    ],
)
def test_ambiguous_times_are_rejected(times, options, message):
    with pytest.raises(SeqrecError, match=message):
        read_times(times, **options)

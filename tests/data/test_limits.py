"""Size limits, error hints, and fuzzing."""

import gzip
import re
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqrec.data.reading import files, read_interactions, read_titles
from seqrec.errors import SeqrecError

EVENT = '{"user": 1, "item": 2}\n'


def test_excessive_decompression_is_rejected(read):
    with pytest.raises(SeqrecError, match="over 200 times its size"):
        read(gzip.compress(b"1,2\n" * 2**20) * 1500)


def test_overlong_line_is_rejected(read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 100)
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1000)
    with pytest.raises(SeqrecError, match="line 3: a line may hold at most"):
        read("user,item\n1,2\n1," + "x" * 5000 + "\n")


def test_excess_columns_are_rejected(read):
    with pytest.raises(SeqrecError, match=r"over 10,000 columns.*--format histories"):
        read(line := ",".join(map(str, range(20_000))))
    assert read(line, format="histories").num_events == 19_999


@pytest.mark.parametrize("earlier", [1, 2000])
@pytest.mark.parametrize("value", ["[" * 2000 + "]" * 2000, '{"a":' * 2000 + "1" + "}" * 2000, "9" * 5000], ids=len)
def test_json_beyond_limits_is_rejected(read, value, earlier):
    with pytest.raises(SeqrecError, match=f"line {earlier + 1}: .*100 levels deep.*4,300 digits"):
        read(EVENT * earlier + EVENT.replace("2", value))


def test_huge_integer_id_is_rejected():
    for source in ({1: [10**5000]}, {"user": [1], "item": [10**5000]}):
        with pytest.raises(SeqrecError, match="4300 digits"):
            read_interactions(source)


@pytest.mark.parametrize(
    "content",
    ["B01,A77,5.0,1300000000\nB02,A77,4.0,1300000001\n", "1 5 4 2024-01-01 10:00:00\n2 5 4 2024-01-01 10:00:00\n"],
)
def test_histories_format_is_not_suggested_for_timed_rows(read, content):
    with pytest.raises(SeqrecError, match="The columns are '1', '2'") as error:
        read(content)
    assert "--format" not in str(error.value)


@pytest.mark.parametrize(
    ("times", "orders"),
    [
        ([1022024, 2012024], [[1, 0], [0, 1]]),
        (["01/02/2024 9:00 PM", "02/01/2024 10:00 AM"], [[1, 0], [0, 1]]),
        (["01/02/2024 10:00 +0100", "02/01/2024 10:00 +0100"], [[1, 0], [0, 1]]),
        (["15/01/24", "16/02/23"], [[1, 0], [0, 1]]),
    ],
)
def test_suggested_time_formats_work(times, orders):
    table = pa.table({"user": [1, 1], "item": [0, 1], "time": times})
    with pytest.raises(SeqrecError) as error:
        read_interactions(table)
    suggested = re.findall(r'time_format="(.*?)"', str(error.value))
    assert [read_interactions(table, time_format=pattern).histories()[1] for pattern in suggested] == orders


FRAGMENTS = [
    *(
        b"user",
        b"item",
        b"items",
        b"item_list",
        b"time",
        b"date",
        b"hour",
        b"rating",
        b"title",
        b"NA",
        b"a",
        b"1",
        b"7.0",
    ),
    *(b"2024-01-31", b"1/2/24", b"10:30", b" pm", b"+99", b"1700000000", b"Jan", b"1e999", b"null", b"\xc2\xb2"),
    *(bytes([byte]) for byte in b',,,;\t |::\n\n\n\r""{}[].\0\xe9'),
    *(b"::", b"\xff\xfe", b"\x1f\x8b", b"PAR1"),
]
STARTS = [b"", b"user,item\n", b"user,item,time\nu,i,", b"user\titem\titem_list\n", b'{"user":1,"item":', b"1 2\n"]


@settings(max_examples=400)
@given(
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(FRAGMENTS), max_size=20).map(b"".join) | st.binary(max_size=40),
    st.sampled_from([None, None, None, "csv", "jsonl", "pairs", "histories"]),
)
def test_arbitrary_bytes_return_log_or_raise_seqrec_error(tmp_path_factory, start, rest, format):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_bytes(start + rest)
    with suppress(SeqrecError):
        log = read_interactions(path, format=format)
        assert sum(map(len, log.histories().values())) == log.num_events > 0
    with suppress(SeqrecError):
        assert all(read_titles(path).values())

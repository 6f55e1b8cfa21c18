import gzip
import os

import pandas as pd
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError


@pytest.fixture
def days(tmp_path):
    (directory := tmp_path / "days [all]").mkdir()
    (directory / "day-10.csv").write_text("item;user\nc;1\n")
    (directory / "day-2.csv.gz").write_bytes(gzip.compress(b"user,item\n1,b\n"))
    (directory / "day-1.csv").write_text("user,item\n1,a\n")
    (directory / "day-0.csv").write_text("user,item,date,time\n")
    (directory / "day-4.csv").write_text("")
    (directory / ".DS_Store").write_bytes(bytes(20))
    return directory


def test_directory_glob_and_list_are_expanded(days):
    assert read_interactions(days).histories() == {"1": ["a", "b", "c"]}
    assert read_interactions(f"{days.parent}/**/day-1*.csv").histories() == {"1": ["a", "c"]}
    assert read_interactions([days / "day-10.csv", str(days)]).histories() == {"1": ["c", "a", "b"]}
    with pytest.raises(SeqrecError, match="No such file"):
        read_interactions([days, f"{days.parent}/*.tsv"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item\n1,d\n2,\n", "day-5.csv, line 3: in column 'item'"),
        ("session,item\n1,d\n", "day-5.csv: there is no column 'user'"),
        ("user,item,time\n1,d,5\n", "day-5.csv has a time column, and the files before it have none"),
    ],
)
def test_error_names_file(days, content, message):
    (days / "day-5.csv").write_text(content)
    with pytest.raises(SeqrecError, match=message):
        read_interactions(days)


@pytest.mark.parametrize("keys", [["date"], ["user", "date"]])
def test_partition_directories_add_columns(tmp_path, keys):
    frame = pd.DataFrame({"user": "a b", "item": [3, 2, 1], "date": ["2024-01-02", "2024-01-01", "2024-01-01"]})
    frame.assign(time=["07:00", "21:00", "08:00"]).to_parquet(tmp_path, partition_cols=keys)
    (tmp_path / "_SUCCESS").write_text("{}")
    assert read_interactions(tmp_path).histories() == {"a b": [1, 2, 3]}


@pytest.mark.parametrize(("later", "histories"), [(7.0, {7: [1, 2]}), ("7", {"7": [1, 2]})])
def test_file_column_types_are_unified(tmp_path, later, histories):
    pd.DataFrame({"user": [7], "item": [1]}).to_parquet(tmp_path / "a")
    pd.DataFrame({"user": [later], "item": [2]}).to_parquet(tmp_path / "b")
    assert read_interactions(tmp_path).histories() == histories


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs named file descriptors")
def test_pipe_is_read():
    out, write_fd = os.pipe()
    with open(out, "rb"):
        with open(write_fd, "wb") as stream:
            stream.write(b"user,item\n1,a\n")
        assert read_interactions(f"/dev/fd/{out}").histories() == {"1": ["a"]}


def write_events(path, user=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"user": [user], "item": [5]}).to_parquet(path)


@pytest.mark.parametrize("marker", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("source", ["", "table", "table/day=1", "table/**/*.parquet"])
def test_table_format_directory_is_rejected(tmp_path, marker, source):
    write_events(path := tmp_path / "table" / "day=1" / "0.parquet")
    (marker_path := tmp_path / "table" / marker).parent.mkdir()
    marker_path.write_text("{}")
    with pytest.raises(SeqrecError, match=r"table has .* deleted rows.*Arrow table"):
        read_interactions(tmp_path / source)
    assert read_interactions([path]).num_events == 1


def test_glob_skips_underscore_directories_below_its_prefix(tmp_path):
    write_events(tmp_path / "_export" / "0.parquet")
    write_events(tmp_path / "_export" / "_temporary" / "0" / "1.parquet", user=2)
    assert read_interactions(tmp_path / "_export" / "**" / "*.parquet").histories() == {1: [5]}


def test_default_partition_is_missing_user(tmp_path):
    pd.DataFrame({"user": ["7", None], "item": [1, 2]}).to_parquet(tmp_path, partition_cols=["user"])
    with pytest.raises(SeqrecError, match=r"__HIVE_DEFAULT_PARTITION__.*the value is missing"):
        read_interactions(tmp_path)
    assert read_interactions(tmp_path, missing_users="drop").histories() == {"7": [1]}


def test_identical_file_is_skipped_within_its_partition(tmp_path):
    for name in ("week=1/day6.csv", "week=1/day6 (1).csv", "week=2/day6.csv"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("user,item\n1,a\n")
    (tmp_path / "week=2" / "day7.csv").write_text("user,item\n1,b\n")
    log = read_interactions(tmp_path)
    assert log.histories() == {"1": ["a", "a", "b"]}
    assert "is identical to" in log.notes[0]

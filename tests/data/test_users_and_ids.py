import pandas as pd
import pyarrow as pa
import pytest

from seqrec.data.id_map import IdMap
from seqrec.data.reading import read_interactions, read_titles
from seqrec.errors import SeqrecError


def make_log_with_user(name, rows, others=10):
    return "user,item\n" + "".join(f"u{n // 5},i{n % 5}\n" for n in range(5 * others)) + f"{name},x\n" * rows


def test_rows_with_no_user_can_be_dropped(read):
    with pytest.raises(SeqrecError, match=r"line 52: .*missing.*the 2 such rows.*--missing-users drop"):
        read(make_log_with_user("", 2))
    log = read(make_log_with_user("", 2), missing_users="drop")
    assert (log.num_users, log.num_items, log.num_events) == (10, 5, 50)
    assert "Dropped 2 of 52 events, which have no user." in log.notes
    frame = pd.DataFrame({"user": [1, None, 1], "item": [5, None, 6]})
    assert read_interactions(frame, missing_users="drop").histories() == {1: [5, 6]}
    with pytest.raises(SeqrecError, match="No row has both"):
        read("user,item\n,a\n", missing_users="drop")
    with pytest.raises(SeqrecError, match="must be one of error, drop, keep"):
        read_interactions(frame, missing_users=True)


@pytest.mark.parametrize("name", ["NA", "NULL", "\\N"])
@pytest.mark.parametrize("others", [10, 1000])
def test_frequent_placeholder_user_requires_policy(read, name, others):
    content = make_log_with_user(name, 30, others)
    with pytest.raises(SeqrecError, match=r"is on 30 rows.*--missing-users drop.*--missing-users keep"):
        read(content)
    assert name not in read(content, missing_users="drop").histories()
    assert read(content, missing_users="keep").histories()[name] == ["x"] * 30
    assert read(make_log_with_user(name, 3, others)).histories()[name] == ["x"] * 3


def test_point_zero_suffix_is_stripped(read):
    log = read("user,item\n12346.0,1.0\n,1.5\n9.0,1.5\n", missing_users="drop")
    assert list(log.histories().items()) == [("9", ["1.5"]), ("12346", ["1.0"])]
    assert any("without the .0" in note for note in log.notes)
    assert read("user,item\nu,7\nu,7.0\n").histories() == {"u": ["7", "7.0"]}
    assert read("item,title\n7.0,Heat\n", read_titles) == {"7": "Heat"}


def test_id_map_matches_ids_without_point_zero():
    id_map = IdMap(pa.array(["7.0", "12.0"]))
    assert id_map.to_indices(pa.array(["12", "7.0", "8"])).tolist() == [1, 0, -1]
    assert id_map.to_indices(pa.array([7])).tolist() == [0]
    assert IdMap(pa.array(["7.0", "7"])).to_indices(pa.array(["7"])).tolist() == [1]


def test_point_zero_suffix_may_differ_between_files(tmp_path):
    (tmp_path / "a.csv").write_text("user,item\n7.0,a\n")
    (tmp_path / "b.csv").write_text("user,item\n7,b\n")
    assert read_interactions(tmp_path).histories() == {"7": ["a", "b"]}


def make_log_with_items(items, ascii_rows):
    return "user,item\n" + "u,plain\n" * ascii_rows + "".join(f"z,{item}\n" for item in items)


@pytest.mark.parametrize("ascii_rows", [0, 3000])
@pytest.mark.parametrize(("items", "encoding"), [(["Москва", "Киев"], "cp1251"), (["żółć", "książka"] * 2, "cp1250")])
def test_other_encodings_require_option(read, items, encoding, ascii_rows):
    content = make_log_with_items(items, ascii_rows).encode(encoding)
    with pytest.raises(SeqrecError, match=f"line {ascii_rows + 2}: .*--encoding"):
        read(content)
    assert read(content, encoding=encoding).histories()["z"] == items
    with pytest.raises(SeqrecError, match="unknown encoding"):
        read(content, encoding="cyrillic-ish")


@pytest.mark.parametrize("ascii_rows", [0, 3000])
def test_invalid_utf8_byte_error_names_line(read, ascii_rows):
    with pytest.raises(SeqrecError, match=f"line {ascii_rows + 5}: .*--encoding"):
        read(make_log_with_items(["café"] * 3, ascii_rows).encode() + b"z,caf\xe9\n")


@pytest.mark.parametrize("ascii_rows", [0, 3000])
def test_windows_1252_is_read_with_a_note(read, ascii_rows):
    log = read(make_log_with_items(items := ["café", "Größe", "£5 voucher"], ascii_rows).encode("cp1252"))
    assert log.histories()["z"] == items
    assert any("Windows-1252" in note and "--encoding" in note for note in log.notes)

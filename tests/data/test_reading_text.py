import gzip
import re

import pyarrow as pa
import pytest

from seqrec.data.reading import files, read_interactions, read_titles
from seqrec.errors import SeqrecError

HEADER = "user_id,item_id,rating,timestamp\n"
ROWS = "u1,007,4.5,30\nNA,café,3.0,20\nu1,7,2.5,10\nNA,9223372036854775809,5.0,40\n0,0,1.0,5\n"
CLEAN = HEADER + ROWS
HISTORIES = {"0": ["0"], "NA": ["café", "9223372036854775809"], "u1": ["7", "007"]}
QUOTED = re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN)
VARIANTS = {
    "clean": CLEAN,
    **{f"separator {separator!r}": CLEAN.replace(",", separator) for separator in ["\t", ";", "|", " ", "::", "   "]},
    **{encoding: CLEAN.encode(encoding) for encoding in ["utf-8-sig", "utf-16", "cp1252"]},
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "a field of 150 KB": HEADER.replace("\n", ",review\n") + ROWS.replace("\n", f',"{"long " * 30_000}\n"\n'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "words": "User ID,ITEM-ID,Rating,Time Stamp\n" + ROWS,
    "movielens names": "userId,movieId,rating,timestamp\n" + ROWS,
    "amazon names": "reviewerID,parent_asin,overall,unixReviewTime\n" + ROWS,
    "recbole": ("user_id:token,item_id:token,rating:float,timestamp:float\n" + ROWS).replace(",", "\t"),
    "title": "User item ratings, 2024\n\n,,,\n" + CLEAN,
    "group names": "User,Item,,\n" + CLEAN,
    "excel separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": QUOTED,
    "quoted with spaces": QUOTED.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on some rows": CLEAN.replace("0\n", "0,,\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": QUOTED.replace(".", ","),
    "index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "text over two lines": HEADER.replace("\n", ",review\n") + ROWS.replace("\n", ',"good,\n""very"""\n'),
    "bare quotes with tabs": (HEADER.replace("\n", ",song\n") + ROWS.replace("\n", ',"12 mix\n')).replace(",", "\t"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_matches_reference(read, name):
    log = read(VARIANTS[name])
    assert list(log.histories().items()) == list(HISTORIES.items())
    assert log.item_ids.to_pylist() == ["0", "7", "007", "café", "9223372036854775809"]
    assert log.times.tolist() == [5, 20, 40, 10, 30]
    assert read(VARIANTS[name], min_rating=4.5).histories() == {"NA": ["9223372036854775809"], "u1": ["007"]}


@pytest.mark.parametrize("name", VARIANTS)
def test_rows_may_span_blocks(read, name, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 120)
    content = VARIANTS[name]
    if isinstance(content, str) and content.endswith("\n"):
        content += content[content.index("\n", content.index("timestamp" if "timestamp" in content else "Time")) :] * 9
    log = read(content, missing_users="keep")
    monkeypatch.undo()
    assert log.histories() == read(content, missing_users="keep").histories()


@pytest.mark.parametrize("item", ["é", "Größe", "€5", "№ 9", "商品", "Ёж", "👍", "ÀÉÎ", "x±½", "ñ"])
@pytest.mark.parametrize("earlier_rows", [0, 5, 3000])
def test_utf8_ids_are_exact_wherever_they_first_appear(read, item, earlier_rows):
    assert read("user,item\n" + "a,b\n" * earlier_rows + f"z,{item}\n").histories()["z"] == [item]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "u1,8,4.5\n", "line 7: expected 4 fields but found 3"),
        (CLEAN + "u1,8,4,5,50\n", "line 7: expected 4 fields but found 5"),
        (CLEAN + "u1,,4,50\n", "line 7: in column 'item_id', the value is missing"),
        (CLEAN + ",,4,\n", "line 7: in column 'user_id', the value is missing"),
        ("Title\n\n" + CLEAN + "\n,,,\nu1,8,4,soon\n", "line 11: in column 'timestamp', 'soon' is not a number"),
        ('user,item,time\r\na,"two\r\nlines",1\r\n\r\nb,c,\r\n', "line 5: in column 'time', the value is missing"),
        ('user,item\na,b\na,"c\na,d\na,"e\n', "line 3: a quoted field is not closed"),
        ('user,item\na,b\na,"c', "line 3: a quoted field is not closed"),
        ('user,item\na,"Big" one\n', "line 2: a quoted field is not closed"),
        ("user,item\na,b\nuser,item\n", "line 3: the header is repeated"),
        ("u9,8,4,50\n" + CLEAN, "line 1: this looks like data, but the header is on line 2"),
        (CLEAN + "u1,1.23457E+18,4,50\n", "line 7: .* a spreadsheet has rounded"),
        ("1::2::3::900000000\n1::3::4\n1::4::5::900000001\n", "line 2: expected 4 fields but found 3"),
        ("1 2\n1 3\n\n1 4 5\n2 2\n2 3\n", "line 4: expected 2 fields but found 3"),
        ("1 2 3\n2 4 5 6\n3\n", "line 3: '3' has no item"),
        ("1 2 3\n2 4 5 6\n1 7\n", "line 3: user '1' is on line 1 too"),
        ('{"user": 1, "item": 2}\n\n{"user": 1}\n', "line 3: in column 'item', the value is missing"),
        ('{"user": 1, "item": 2}\n' * 1200 + '{"user": 1, "it\n', "line 1201: JSON Lines needs"),
        ('[{"user": 1, "item": 2}]', "is one JSON array"),
        ('// events\n{"user": 1, "item": 2}\n', "line 1: JSON Lines needs"),
        ('{"user": 1, "item": 2}\n[1, 2]\n', "line 2: JSON Lines needs one JSON object"),
        ("Ratings\n1::2::3::900000000\n1::4::5::900000001\n", "line 1: expected 4 fields but found 1"),
        ("user,item,item\na,b,c\n", "'item' or 'item' may hold the item.*Rename one"),
        (HEADER, "no rows"),
        (" \n", "is empty"),
        (",,\n,,\n", "is empty"),
        (b"PK\x03\x04....", "zip archive or a workbook"),
        (bytes(range(256)), "line 3: this is not utf-8 text"),
        (b"PAR1 cut short", "Cannot read"),
        (gzip.compress(CLEAN.encode())[:-12], "Truncated compressed stream"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_invalid_input_error_names_line(read, content, message):
    with pytest.raises(SeqrecError, match=message):
        read(content)


def test_missing_files_are_rejected(tmp_path):
    with pytest.raises(SeqrecError, match="No such file"):
        read_interactions(tmp_path / "absent.csv")
    with pytest.raises(SeqrecError, match="is empty"):
        read_interactions(tmp_path)
    with pytest.raises(SeqrecError, match="The data sets are ml-100k, "):
        read_interactions("ml-2m")


def test_ambiguous_columns_must_be_named(read):
    views = "session_id;user_id;item_id;timeframe;eventdate\n1;NA;5;90;2020-01-01\n1;NA;6;8;2020-01-01\n"
    with pytest.raises(SeqrecError, match=r"'session_id' or 'user_id'.*'eventdate'.*user_column= \(--user-column\)"):
        read(views)
    with pytest.raises(SeqrecError, match=r"'timeframe' or 'eventdate'.*--time-column"):
        read(views, user_column="session_id")
    with pytest.raises(SeqrecError, match="there is no column 'visit'"):
        read(views, user_column="visit")
    with pytest.raises(SeqrecError, match="'item_id' is named twice"):
        read(views, user_column="item_id", item_column="item_id")
    assert read(views, user_column="Session ID", time_column="timeframe").histories() == {"1": ["6", "5"]}


def test_unknown_names_are_listed_and_can_be_named(read):
    content = "Export 2024\nKunde,Artikel\n1,5\n1,6\n"
    with pytest.raises(SeqrecError, match="The columns are 'Kunde', 'Artikel'"):
        read(content)
    assert read(content, user_column="kunde", item_column="Artikel").histories() == {"1": ["5", "6"]}


@pytest.mark.parametrize("times", ["when,2024-02-01,2024-01-01", "x,1700000009,1700000001", "seen_at,2,1"])
def test_unrecognised_time_column_raises(read, times):
    name, later, earlier = times.split(",")
    content = f"user,item,{name}\na,b,{later}\na,c,{earlier}\n"
    with pytest.raises(SeqrecError, match=f"'{name}' may hold the time"):
        read(content)
    assert read(content, time_column=name).histories() == {"a": ["c", "b"]}
    assert read(content, time_column="none").histories() == {"a": ["b", "c"]}


def test_row_order_is_time_order_without_a_time_column(read):
    log = read("user,item,price\na,9,1\nb,1,2\na,3,1\n")
    assert (log.histories(), log.times) == ({"a": ["9", "3"], "b": ["1"]}, None)
    assert "no time column" in log.notes[0]


@pytest.mark.parametrize(
    ("content", "histories"),
    [
        ("1 5\n2 7\n1 4\n", {"1": ["5", "4"], "2": ["7"]}),
        ("1,5\n2,7\n1,4\n", {"1": ["5", "4"], "2": ["7"]}),
        ("u1\ti5 \r\n\r\nu1\ti4\r\n", {"u1": ["i5", "i4"]}),
        ("1 5 4  3\n2 7\n", {"1": ["5", "4", "3"], "2": ["7"]}),
        ("1\t5\t4\t3\n2\t7\t\t\n", {"1": ["5", "4", "3"], "2": ["7"]}),
        ("1 5 4 3 2 1\n2 1 2 3 4 5\n", {"1": list("54321"), "2": list("12345")}),
        ("1\t5\t3\t900000002\n1\t4\t1\t900000001\n", {"1": ["4", "5"]}),
        ("1 5 3 900000002\n2 4 1 900000001\n", {"1": ["5"], "2": ["4"]}),
        ("1::005::10::1300000002\n1::5::0::1300000001\n", {"1": ["5", "005"]}),
    ],
)
def test_headerless_layouts_are_detected(read, content, histories):
    assert read(content).histories() == histories


def test_histories_starting_like_pairs_are_detected(read):
    content = "".join(f"{user} 1\n" for user in range(200)) + "200 1 2 3\n"
    assert read(content).histories()["200"] == ["1", "2", "3"]


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_rows_that_could_be_a_table_or_histories_need_an_option(read, separator):
    content = "1 5 3\n2 4 1\n".replace(" ", separator)
    with pytest.raises(SeqrecError, match=r"--user-column.*--format histories"):
        read(content)
    assert read(content, format="histories").histories() == {"1": ["5", "3"], "2": ["4", "1"]}
    assert read(content, user_column=1, item_column="2").histories() == {"1": ["5"], "2": ["4"]}


@pytest.mark.parametrize(
    "content",
    [
        "1 5 3\n1 4 1\n",
        "1\t4,5,6\n2\t7,8\n",
        "1\tToy Story\n2\tHeat\n",
        "My histories\n1 2 3\n2 4 5 6\n",
        "Export 2024\n1 2 3\n2 4 5 6\n",
        "ann tea\nann jam\n",
    ],
)
def test_other_headerless_files_are_rejected(read, content):
    with pytest.raises(SeqrecError, match="--format histories"):
        read(content)


def test_format_disambiguates_word_ids(read):
    assert read("ann tea\nann jam\n", format="pairs").histories() == {"ann": ["tea", "jam"]}
    assert read("ann tea jam\nbo tea\n", format="histories").histories() == {"bo": ["tea"], "ann": ["tea", "jam"]}
    assert read("ann 1 2\nu2 3\n", format="histories").histories() == {"u2": ["3"], "ann": ["1", "2"]}
    with pytest.raises(SeqrecError, match="line 2: expected 2 fields"):
        read("user_id items\n1 2 3\n", format="histories")
    with pytest.raises(SeqrecError, match="must be one of csv, "):
        read(CLEAN, format="xlsx")


@pytest.mark.parametrize(
    ("lines", "histories"),
    [
        (
            '{"reviewerID": "A", "asin": "007", "reviewTime": "01 2, 2014", "unixReviewTime": 1388620800, "x": [1]}\n\n'
            '{"asin": "7", "reviewerID": "A", "unixReviewTime": 1388534400, "x": "changes type"}\n',
            {"A": ["7", "007"]},
        ),
        ('{"user": 1, "item": 9007199254740993}\n', {1: [9007199254740993]}),
        ('{"user": "2024-01-01", "item": 99999999999999999999}\n', {"2024-01-01": ["99999999999999999999"]}),
        ('{"user": 1, "item": 5}\n' * 1200 + '{"user": 1, "item": "x"}', {1: ["5"] * 1200 + ["x"]}),
    ],
    ids=["amazon", "integers", "text", "mixed"],
)
def test_json_lines_keep_ids(read, lines, histories):
    assert read(lines).histories() == histories
    assert read(gzip.compress(lines.encode())).histories() == histories


@pytest.mark.parametrize(
    "content",
    [
        'movieId,title,genres\n01,"Café, The (1999)",Drama|War\n2,Plain,Drama\n3,,Drama\n',
        "01::Café, The (1999)::Drama|War\n2::Plain::Drama\n".encode("cp1252"),
        "01|Café, The (1999)|01-Jan-1999||0\n2|Plain|||1\n",
        "item_id:token\tmovie_title:token_seq\n01\tCafé, The (1999)\n2\tPlain\n",
        "Name;ID\nCafé, The (1999);01\nPlain;2\n",
    ],
)
def test_read_titles_supports_layouts(read, content):
    assert read(content, read_titles) == {"01": "Café, The (1999)", "2": "Plain"}

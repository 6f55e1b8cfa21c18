"""A rule is obeyed or rejected, and never ignored."""

import pyarrow.parquet as pq
import pytest
from logs import make_cyclic_log, make_recommender

from seqrec import SeqrecError, read_interactions
from seqrec.cli.main import main
from seqrec.data.reading import read_id_file

NUMERIC_IDS = read_interactions({1: [61]}).reading
TITLE_IDS = read_interactions({1: ["Heat, The", "205 55 R16"]}).reading
NO_READING = {}


@pytest.fixture(scope="module")
def recommender():
    return make_recommender(epochs=1).fit(make_cyclic_log(users=20, items=9), refit=False)


@pytest.mark.parametrize(
    "content",
    [
        "4.0\n5.0\n6.0\n",
        "[4, 5, 6]",
        '[\n  "4",\n  5.0,\n  6\n]\n',
        "['4', '5', '6']",
        "4,5,6\n",
        '"4"; "5"; "6"',
        "4 5 6",
        "1 4\n1 5\n1 6\n2 7\n",
        "1.0 4.0\n1.0 5.0\n1.0 6.0\n",
        "user item\n1 4\n1 5\n1 6\n",
        "1 4 5 6\n2 7\n",
    ],
)
def test_exclude_file_is_obeyed(recommender, content, tmp_path):
    recommender.save(tmp_path / "model")
    (tmp_path / "log").write_text("user,item\n1,0\n")
    (tmp_path / "rule").write_text(content)
    model, log, rule, output = (str(tmp_path / name) for name in ("model", "log", "rule", "top.parquet"))
    assert main(["recommend", model, log, "--exclude", rule, "--no-remove-seen", "--out", output]) == 0
    assert sorted(pq.read_table(output)["item_id"].to_pylist()) == [0, 1, 2, 3, 7, 8]


@pytest.mark.parametrize("user, key", [("1", "1.0"), (1, "1.0"), ("1.0", 1)])
def test_rule_matches_float_spelling_of_user(recommender, user, key):
    assert recommender.recommend({user: [0]}, allow={key: ["4.0"]}, remove_seen=False)["item_id"].to_pylist() == [4]


@pytest.mark.parametrize("trained", [TITLE_IDS, NO_READING])
@pytest.mark.parametrize("ids", [["205 55 R16"], ["Toy Story", "Heat, The", "Up Town"], ["item_id", "1 2", "3 4"]])
def test_ids_with_separators_are_not_split(read, trained, ids):
    assert read("\n".join(ids), lambda path: read_id_file(str(path), trained)) == ids


@pytest.mark.parametrize(
    "content, trained",
    [
        ("1,61", NUMERIC_IDS),
        ("61\n62,63\n64\n65\n66\n", NUMERIC_IDS),
        ("Artikel,Preis\n61,3\n", NUMERIC_IDS),
        ("ann tea\nann jam\n", NUMERIC_IDS),
        ('{"1": [61]}', NUMERIC_IDS),
        ("1 61\n2 62\n", TITLE_IDS),
        ("1 61\n2 62\n", NO_READING),
        ("Up,Heat, The", TITLE_IDS),
    ],
)
def test_ambiguous_rule_file_is_rejected(read, content, trained):
    with pytest.raises(SeqrecError, match="under the header item_id"):
        read(content, lambda path: read_id_file(str(path), trained))

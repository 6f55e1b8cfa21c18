"""A model reads a log as its training log was read, and a filtered event is still seen."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import make_cyclic_log, make_recommender, to_event_columns

from seqrec import Recommender, SeqrecError, read_interactions
from seqrec.cli.main import main
from seqrec.config.settings import Settings
from seqrec.data.reading import read_as_trained
from seqrec.data.splits import split_log

NAMES = {"user_column": "who", "item_column": "what", "time_column": "when", "rating_column": "liked"}


def make_ratings(histories):
    """{user: [(item, rating)]}"""
    rows = [(user, item, n, stars) for user, events in histories.items() for n, (item, stars) in enumerate(events)]
    return pd.DataFrame(rows, columns=list(NAMES.values()))


FRAME = make_ratings(
    {user: [(x, 1 if (user + x) % 4 == 0 else 5) for x in items] for user, items in make_cyclic_log().items()}
)
VISITORS = make_ratings({"mixed": [(3, 5), (4, 5), (5, 1)], "grumpy": [(item, 1) for item in range(38)]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    log = read_interactions(FRAME, **NAMES, min_rating=4, collapse_repeats=True, k_core=2)
    make_recommender().fit(log, refit=False, out=(directory := tmp_path_factory.mktemp("run")))
    return directory


@pytest.fixture(scope="module")
def model(run):
    return Recommender.load(run)


def get_pairs(table):
    return {(row["user_id"], int(row["item_id"])) for row in table.to_pylist()}


def test_low_rated_item_is_neither_input_nor_recommended(model):
    result = model.recommend(VISITORS, k=40)
    assert get_pairs(result) == {("grumpy", 38), ("grumpy", 39)} | {
        ("mixed", x) for x in range(40) if x not in (3, 4, 5)
    }
    expected = model.recommend(VISITORS[:2], k=40, allow=set(range(40)) - {5})
    assert result[:-2].equals(expected)
    assert result["source"][-1].as_py() == "popular"
    for log in (FRAME, read_interactions(FRAME, **NAMES, min_rating=4, k_core=5)):
        assert not get_pairs(model.recommend(log, k=40)) & set(zip(FRAME.who, FRAME.what, strict=True))


def test_commands_use_stored_options(run, model, tmp_path, capsys):
    VISITORS.to_csv(visitors := tmp_path / "visitors.csv", index=False)
    FRAME.to_csv(all_users := tmp_path / "all.csv", index=False)
    out = str(tmp_path / "top.parquet")
    assert main(["recommend", str(run), str(visitors), "--out", out, "-k", "40", "--user=mixed", "--user=grumpy"]) == 0
    assert get_pairs(pq.read_table(out)) == get_pairs(model.recommend(VISITORS, k=40))
    assert main(["recommend", str(run), str(visitors), "--out", out, "--min-rating=0"]) == 0
    assert set(pq.read_table(out)["source"].to_pylist()) == {"model"}
    assert main(["evaluate", str(run), str(all_users), "--json", "--k-core=2"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == model.metrics["test"]


@pytest.mark.parametrize(
    "source, history",
    [
        ({"u": [3, 3, 4, 5]}, [3, 4, 5]),
        (read_interactions({"u": [3, 3, 4, 5]}), [3, 4, 5]),
        ({"who": ["u"] * 3, "what": [5, 4, 3], "when": [2, 1, 0]}, [3, 4, 5]),
        ({"user_id": ["u"] * 3, "item_id": [5, 4, 3], "rating": [1, 5, 5], "timestamp": [2, 1, 0]}, [3, 4]),
        (pa.table({"user_id": ["x"] * 3, "who": ["u"] * 3, "item": [3, 3, 4]}).to_reader(), [3, 4]),
    ],
    ids=["histories", "log", "no ratings", "default names", "some names"],
)
def test_stored_option_applies_if_source_has_column(model, source, history):
    assert model.read(source).histories() == {"u": history}


def test_missing_required_column_raises(model, tmp_path):
    with pytest.raises(SeqrecError, match="no item column"):
        model.read(VISITORS.drop(columns="what"))
    with pytest.raises(SeqrecError, match="no column 'nobody'"):
        model.read(VISITORS, user_column="nobody")
    VISITORS.to_csv(tmp_path / "1.csv", index=False)
    VISITORS.drop(columns="liked").to_csv(tmp_path / "2.csv", index=False)
    with pytest.raises(SeqrecError, match=r"2\.csv: there is no column 'liked'"):
        model.read(tmp_path)
    assert "This log has none" in model.read(tmp_path / "2.csv").notes[-1]


def test_column_numbers_apply_to_same_layout_only(tmp_path):
    FRAME[["when", "what", "who"]].to_csv(path := tmp_path / "bare.csv", index=False, header=False)
    log = read_interactions(path, user_column=3, item_column=2, time_column=1)
    recommender = make_recommender(epochs=1).fit(log, refit=False)
    assert recommender.read(path).histories() == log.histories()
    (path := tmp_path / "pairs.txt").write_text("7 1\n7 2\n8 1\n")
    assert recommender.read(path).histories() == {"7": ["1", "2"], "8": ["1"]}


def test_evaluate_skips_collapsed_repeats():
    raw = {user: [item for item in items for _ in range(2)] for user, items in make_cyclic_log().items()}
    recommender = make_recommender(epochs=1).fit(read_interactions(raw, collapse_repeats=True))
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        recommender.evaluate(raw)


def test_seen_items_include_filtered_events_of_earlier_visits_only():
    events = to_event_columns({1: [[0], [1, 2], [3], [4, 5], [6]], 2: [[2, 4, 6]]})
    log = read_interactions(events | {"rating": [5, 5, 1, 5, 1, 5, 1, 5, 5, 5]}, min_rating=4)
    test = split_log(log, Settings()).test
    assert [x.pack()[0].tolist() for x in (test.histories, test.seen, test.visits)] == [[0, 1, 3], [0, 1, 2, 3], [5]]


@pytest.mark.parametrize("item", ["205 55 R16", "1,2,3", "[REC]"])
def test_request_keeps_id_that_looks_like_list(item, tmp_path):
    histories = {user: [item if x == 3 else str(x) for x in items] for user, items in make_cyclic_log(users=20).items()}
    make_recommender(epochs=1).fit(histories, refit=False).save(tmp_path)
    recommender = Recommender.load(tmp_path)
    assert recommender.recommend({"user": ["new"], "item": [item]}, 1)["unknown_items"].to_pylist() == [0]
    assert recommender.read({"user": ["new"], "item": [str([item, "4"])]}).histories() == {"new": [item, "4"]}


@pytest.mark.parametrize(
    "column, training_cell, cell, history",
    [
        ("item", "11 12 13", "11 12", ["11", "12"]),
        ("items", "11 12 13", "11", ["11"]),
        ("items", "Toy Story,Heat", "Toy Story", ["Toy Story"]),
    ],
)
def test_request_cells_are_split_as_in_training(column, training_cell, cell, history):
    trained = read_interactions({"user": ["a"], column: [training_cell]}).reading
    assert read_as_trained({"user": ["b"], column: [cell]}, trained).histories() == {"b": history}

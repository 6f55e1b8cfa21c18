import numpy as np
import pyarrow as pa
import pytest

from seqrec.data.reading import read_interactions
from seqrec.errors import SeqrecError


def make_tied_log(arrange):
    """Thirty users each have item 99, then items 5 to 14 at one time, then item 0."""
    rows = [
        {"user": user, "item": item, "time": time}
        for user in range(30)
        for item, time in [(99, 1), *((item, 2) for item in arrange(list(range(5, 15)))), (0, 3)]
    ]
    return pa.Table.from_pylist(rows)


def test_event_order_matches_stable_sort():
    users, items, times = np.random.default_rng(0).integers(0, 40, (3, 3000)).tolist()
    expected = {}
    for user, item, _ in sorted(zip(users, items, times, strict=True), key=lambda event: event[2]):
        expected.setdefault(user, []).append(item)
    log = read_interactions(pa.table({"user": users, "item": items, "time": times}))
    assert (log.histories(), log.notes) == (expected, ())


@pytest.mark.parametrize("arrange", [sorted, reversed, lambda items: sorted(items, key=str)])
def test_ties_keep_source_order_regardless_of_other_users(arrange):
    history = [99, *arrange(list(range(5, 15))), 0]
    assert read_interactions(make_tied_log(arrange)).histories() == dict.fromkeys(range(30), history)
    assert read_interactions(make_tied_log(arrange)[:12]).histories() == {0: history}


def test_min_rating_filters_events():
    table = pa.table({"user": [1, 1, 2, 1], "item": [7, 8, 9, 6], "stars": [4, 3, 1, 5], "time": [4, 2, 3, 1]})
    log = read_interactions(table, min_rating=4)
    assert (log.histories(), log.item_ids.to_pylist(), log.times.tolist()) == ({1: [6, 7]}, [6, 7], [1, 4])
    assert log.notes == ("The minimum rating of 4 removed 2 events, 1 users and 2 items.",)
    with pytest.raises(SeqrecError, match="removes all 4 events"):
        read_interactions(table, min_rating=6)
    with pytest.raises(SeqrecError, match="--rating-column"):
        read_interactions(table.drop_columns("stars"), min_rating=4)
    with pytest.raises(SeqrecError, match="needs a rating column"):
        read_interactions(log, min_rating=4)


def test_k_core_iterates_to_fixed_point():
    log = read_interactions({1: ["a", "b"], 2: ["b", "a", "c"], 3: ["c", "d"], 4: []}, k_core=2)
    assert log.histories() == {1: ["a", "b"], 2: ["b", "a"]}
    assert log.notes == ("The 2-core removed 3 events, 2 users and 2 items.",)
    with pytest.raises(SeqrecError, match="removes all"):
        read_interactions(log, k_core=3)
    with pytest.raises(SeqrecError, match="--k-core"):
        read_interactions(log, k_core=0)


def test_collapsing_keeps_later_returns_and_other_users():
    log = read_interactions({1: list("aaba"), 2: list("aa"), 3: []}, collapse_repeats=True)
    assert log.histories() == {1: list("aba"), 2: ["a"], 3: []}


def test_k_core_leaves_no_new_repeats():
    log = read_interactions({1: list("axab"), 2: list("ab")}, k_core=2, collapse_repeats=True)
    assert log.histories() == {1: list("ab"), 2: list("ab")}

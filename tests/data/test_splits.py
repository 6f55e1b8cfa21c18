from datetime import date, datetime, timedelta

import numpy as np
import pytest
from logs import make_basket_visits, make_cyclic_log, make_recommender, to_event_columns

from seqrec import Interactions, SeqrecError, read_interactions
from seqrec.config.settings import Settings
from seqrec.data import targets
from seqrec.data.splits import split_log


def to_id_lists(log, histories):
    spans = zip(histories.starts, histories.lengths, strict=True)
    return [log.item_ids.take(histories.events[start : start + n]).to_pylist() for start, n in spans]


def split_to_lists(log, **settings):
    """Return the training histories, and the (history, visit) pairs of validation and test."""
    log = read_interactions(log)
    split = split_log(log, Settings(**settings))
    pairs = (
        list(zip(to_id_lists(log, x.histories), to_id_lists(log, x.visits), strict=True))
        for x in (split.validation, split.test)
    )
    return to_id_lists(log, split.train), *pairs


def test_leave_one_out_trains_on_short_histories():
    assert split_to_lists({1: [0, 1, 2, 3], 2: [4, 5], 3: [], 4: [6, 7, 8]}, split="leave_one_out") == (
        [[0, 1], [4, 5], [], [6]],
        [([0, 1], [2]), ([6], [7])],
        [([0, 1, 2], [3]), ([6, 7], [8])],
    )


def test_last_visit_holds_out_entire_visit():
    assert split_to_lists(to_event_columns({1: [[0, 1], [3, 2], [4, 5, 6]], 2: [[7, 8], [9]], 3: [[1, 2, 3]]})) == (
        [[0, 1], [7, 8, 9], [1, 2, 3]],
        [([0, 1], [3, 2])],
        [([0, 1, 3, 2], [4, 5, 6])],
    )


def test_last_visit_tests_second_of_two_visits():
    assert split_to_lists(to_event_columns({1: [[0, 1], [3, 2]], 2: [[7], [9]]})) == (
        [[0, 1], [7, 9]],
        [],
        [([0, 1], [3, 2])],
    )


def test_last_visit_equals_leave_one_out_without_ties():
    log = to_event_columns(
        {user: [[item] for item in items[: user % 6 + 1]] for user, items in make_cyclic_log().items()}
    )
    assert split_to_lists(log) == split_to_lists(log, split="leave_one_out")


def test_tied_events_leak_only_in_leave_one_out_with_note():
    log = to_event_columns(make_basket_visits())
    settings = {"epochs": 8, "patience": 0, "averaging": 0}
    by_visit = make_recommender(**settings).fit(log, refit=False).metrics
    assert by_visit["protocol"]["split"] == "last_visit"
    assert by_visit["targets"]["test"] == {"visits": 200, "events": 600, "tied_share": 0}
    assert by_visit["test"]["ndcg@10"] < 0.12 and by_visit["test"]["recall@10"] < 0.15
    by_event = make_recommender(split="leave_one_out", **settings).fit(log, refit=False).metrics
    assert by_event["test"]["ndcg@10"] > 0.8 and by_event["targets"]["test"]["tied_share"] == 1
    assert any(note.startswith("100.0% of the test targets") for note in by_event["notes"])
    assert (
        make_recommender(preset="paper", epochs=1).fit(log, refit=False).metrics["protocol"]["split"] == "leave_one_out"
    )


@pytest.mark.parametrize("split", ["last_visit", "time"])
def test_coarse_times_fall_back_to_event_order(split):
    # Each session has a single timestamp, except one that spans two.
    sessions = {user: [*[[]] * (user % 10), items] for user, items in make_cyclic_log().items()} | {100: [[5, 3], [4]]}
    metrics = make_recommender(epochs=1, split=split).fit(to_event_columns(sessions), refit=False).metrics
    assert metrics["protocol"]["split"] == {"last_visit": "leave_one_out"}.get(split, split)
    assert metrics["targets"]["test"]["visits"] > 50 and metrics["targets"]["test"]["tied_share"] > 0.95


def test_time_split_scores_every_visit_in_period():
    log = to_event_columns({1: [[0], [1], [3, 2], [4], [5], [7, 6]], 2: [[], [], [], [], [8], [9]]})
    assert split_to_lists(log, split="time", validation_from=2, test_from=4) == (
        [[0, 1], []],
        [([0, 1], [3, 2]), ([0, 1, 3, 2], [4])],
        [([0, 1, 3, 2, 4], [5]), ([0, 1, 3, 2, 4, 5], [7, 6]), ([8], [9])],
    )


def test_time_split_trains_only_before_cutoff():
    users = np.random.default_rng(0).integers(10, size=500)
    log = {"user_id": users, "item_id": np.arange(500), "timestamp": np.arange(500) // 7}
    train, *held_out = split_to_lists(log, split="time")
    assert sorted(item for items in train for item in items) == list(range(399))
    scored = [sorted(item for _, visit in pairs for item in visit) for pairs in held_out]
    assert scored == [list(range(399, 448)), list(range(448, 500))]
    with pytest.raises(SeqrecError, match="needs event times"):
        split_log(Interactions.from_histories({1: [1, 2]}), Settings(split="time"))


DAYS = [datetime(2024, 1, 1) + timedelta(days=day) for day in range(30)]
SECONDS = [1704067200 + 86400 * day for day in range(30)]


@pytest.mark.parametrize("times", [DAYS, SECONDS, [1000.0 * time for time in SECONDS]], ids=["dates", "s", "ms"])
@pytest.mark.parametrize("cutoff", ["2024-01-21", date(2024, 1, 21), "2024-01-21 01:00+01:00"], ids=str)
def test_time_split_accepts_date_cutoff(times, cutoff):
    train, validation, test = split_to_lists(
        {"user": [1] * 30, "item": range(30), "time": times}, split="time", test_from=cutoff
    )
    assert (len(train[0]), len(validation), test[0][1], len(test)) == (18, 2, [20], 10)


@pytest.mark.parametrize(
    "times, settings, message",
    [
        (DAYS, {"test_from": "2025-01-01"}, "does not cut the log, whose times run from 2024-01-01 00:00:00 to"),
        (DAYS, {"test_from": "01/02/2024"}, "must be a date such as 2024-01-31"),
        (DAYS, {"test_from": "2024-01-10", "validation_from": "2024-01-11"}, "2024-01-11 is after the test period"),
        (DAYS, {"test_from": "2024-01-10", "split": "last_visit"}, "test_from would do nothing"),
        (range(30), {"test_from": "2024-01-10"}, "no dates or Unix times"),
        (range(30), {"test_from": float("nan")}, "run from 0 to 29"),
    ],
)
def test_time_split_rejects_invalid_cutoff(times, settings, message):
    with pytest.raises(SeqrecError, match=message):
        make_recommender(**settings).fit({"user": [1] * 30, "item": range(30), "time": times})


def test_test_from_selects_time_split():
    metrics = make_recommender(epochs=1, test_from=3).fit(to_event_columns(make_basket_visits(30)), refit=False).metrics
    assert metrics["protocol"] == metrics["protocol"] | {"split": "time", "test_from": "3"}
    assert metrics["targets"]["test"]["events"] == 90


def test_outlier_user_visits_are_subsampled_evenly(monkeypatch):
    monkeypatch.setattr(targets, "MAX_VISITS_PER_USER", 3)
    log = to_event_columns({1: [[item] for item in range(11)]})
    assert [visit for _, visit in split_to_lists(log, split="time", test_from=2)[2]] == [[4], [7], [10]]

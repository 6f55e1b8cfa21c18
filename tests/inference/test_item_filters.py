"""A request's item filters, compared with filtering the full ranking afterwards."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_recommender

from seqrec import SeqrecError
from seqrec.inference import id_cache, item_filters

HISTORIES = {"ana": [3, 4, 5], "ben": [20, 99, 21, 20], "new": []}
id_lists = st.lists(st.integers(0, 44), max_size=30).map(lambda item_ids: [*item_ids, 7])
item_filter_values = (
    st.none()
    | id_lists
    | st.dictionaries(st.sampled_from([*HISTORIES, "absent"]), id_lists | st.sampled_from([[], [50], [50] * 9]))
)


@pytest.fixture(scope="module")
def model():
    recommender = make_recommender(remove_seen=False).fit(make_event_frame(), refit=False)
    assert recommender.metrics["count_weights"]
    return recommender


@pytest.fixture(scope="module")
def full_ranking(model):
    return model.recommend(HISTORIES, k=40).to_pylist()


def get_filter_items(item_ids, user, default):
    return default if item_ids is None else item_ids.get(user, default) if isinstance(item_ids, dict) else item_ids


def assert_same_rows(actual, expected):
    assert [(x["user_id"], x["item_id"], x["source"]) for x in actual] == [
        (x["user_id"], x["item_id"], x["source"]) for x in expected
    ]
    assert [x["score"] for x in actual] == pytest.approx([x["score"] for x in expected], abs=1e-4)


@settings(max_examples=60)
@given(
    allow=item_filter_values,
    exclude=item_filter_values,
    remove_seen=st.booleans(),
    k=st.integers(1, 45),
    min_long_list=st.sampled_from([5, 2000]),
)
def test_combined_filters_match_filtered_full_ranking(
    model, full_ranking, allow, exclude, remove_seen, k, min_long_list
):
    expected = []
    for user, history in HISTORIES.items():
        excluded = {*get_filter_items(exclude, user, ()), *(history if remove_seen else ())}
        eligible = set(get_filter_items(allow, user, range(40))) - excluded
        expected += [row for row in full_ranking if row["user_id"] == user and row["item_id"] in eligible][:k]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item_filters, "MIN_LONG_LIST", min_long_list)
        actual = model.recommend(HISTORIES, k, allow=allow, exclude=exclude, remove_seen=remove_seen)
    assert_same_rows(actual.to_pylist(), expected)


@pytest.mark.parametrize(
    "make_collection", [list, set, np.array, pd.Series, lambda x: np.array(list(map(str, x)), object)]
)
def test_long_id_list_is_cached_until_it_changes(model, make_collection, monkeypatch):
    monkeypatch.setattr(id_cache, "MIN_LONG_LIST", 2)
    model._cached_predictor = None
    lookups = []
    original = id_cache.to_id_list
    monkeypatch.setattr(id_cache, "to_id_list", lambda *args: lookups.append(1) or original(*args))

    def get_recommended_items():
        return set(model.recommend({"u": [1]}, allow=allow)["item_id"].to_pylist())

    allow = make_collection([11, 12, 13])
    assert get_recommended_items() == get_recommended_items() == {11, 12, 13} and len(lookups) == 1
    if isinstance(allow, set):
        allow ^= {11, 14}
    else:
        allow[0] = type(allow[0])(14)
    assert get_recommended_items() == {12, 13, 14}


@pytest.mark.parametrize("make_table", [None, pd.DataFrame, pa.Table.from_pylist])
def test_rank_scores_match_recommend(model, full_ranking, make_table):
    candidates = {"ana": [9, 4, 30, 99, 9], "ben": [1], "new": [2, 8]}
    pairs = [{"item_id": item, "user_id": user} for user, items in candidates.items() for item in items]
    actual = model.rank(HISTORIES, make_table(pairs) if make_table else candidates).to_pylist()
    assert [(x["item_id"], x["source"], x["score"], x["rank"]) for x in actual[3:4]] == [(99, "unknown", -np.inf, 4)]
    assert_same_rows(
        actual[:3] + actual[4:], [row for row in full_ranking if row["item_id"] in candidates[row["user_id"]]]
    )
    assert model.rank(HISTORIES, {"stranger": [2, 8]})["source"].to_pylist() == ["popular"] * 2
    assert len(model.rank(HISTORIES, {})) == len(model.rank(HISTORIES, {"ana": []})) == 0


def test_skip_seen_model_does_not_score_seen_items():
    model = make_recommender(skip_seen=True, epochs=1).fit(make_cyclic_log(), refit=False)
    with pytest.raises(SeqrecError, match="never learned to score seen items"):
        model.recommend(HISTORIES, remove_seen=False)
    actual = model.rank(HISTORIES, {"ana": [4, 30, 6]}).to_pydict()
    assert (actual["item_id"][-1], actual["source"]) == (4, ["model", "model", "seen"])


def test_similar_items_skip_unknown_id_and_apply_allow(model):
    expected = [row for row in model.similar_items([7], k=40).to_pylist() if row["item_id"] in (1, 2, 7, 30)]
    actual = model.similar_items([99, 7], allow=[1, 2, 7, 30, 98]).to_pylist()
    assert [(x["query_id"], x["item_id"]) for x in actual] == [(7, x["item_id"]) for x in expected]


def test_recommend_depends_on_request_time():
    model = make_recommender(request_time=True, epochs=12, averaging=0, remove_seen=False).fit(
        make_event_frame(300), refit=False
    )
    assert model.metrics["protocol"]["request_time"] and model.metrics["test"]["hr@1"] > 0.9
    log = {"user_id": ["a", "b"], "item_id": [5, 5], "timestamp": [START_TIME, START_TIME]}

    def get_top_items(at):
        return model.recommend(log, 1, at=at)["item_id"].to_pylist()

    request_time = datetime.fromtimestamp(START_TIME + 90, UTC)
    assert (
        get_top_items(request_time)
        == get_top_items(START_TIME + 90)
        == get_top_items(request_time.isoformat())
        == get_top_items((START_TIME + 90) * 1000)
        == [6, 6]
    )
    assert get_top_items({"a": START_TIME + 1.5 * DAY_SECONDS, "b": np.datetime64(START_TIME + 90, "s")}) == [15, 6]
    assert set(get_top_items(None)) < {6, 15}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda _: make_recommender().fit(make_cyclic_log()).recommend({}, at=START_TIME), "trained without times"),
        (lambda model: model.recommend(HISTORIES, remove_seen="no"), "remove_seen must be"),
        (lambda model: model.recommend(HISTORIES, exclude=pd.DataFrame({"item_id": [1]})), "Pass the one column"),
        (lambda model: model.recommend({7: [1]}, exclude={7: [1], "7": [2]}), "one user twice"),
        (lambda model: model.rank(HISTORIES, [1, 2]), "candidates must be"),
        (lambda model: model.rank(HISTORIES, {"ana": ["x"]}), "none of the 1 candidates"),
    ],
)
def test_invalid_request_errors_name_their_cause(model, call, message):
    with pytest.raises(SeqrecError, match=message):
        call(model)

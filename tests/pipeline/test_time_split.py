"""By default, nothing that is later than a prediction affects it, and lists are scored for the time of the request."""

import numpy as np
import pandas as pd
import pytest
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_recommender, to_event_columns

from seqrec import Recommender

HOUR = 3600


def make_news_log(hours=range(48)):
    """Each hour has five new articles, which get nearly all of its clicks. A user visits for up to four hours."""
    rows = []
    for hour in hours:
        rng = np.random.default_rng(hour)
        for click in range(120):
            item = 5 * hour + rng.integers(5) if rng.random() < 0.9 else rng.integers(5 * hour + 5)
            rows.append((20 * hour + rng.integers(80), item, START_TIME + hour * HOUR + 30 * click))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


@pytest.fixture(scope="module")
def news_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("news")
    make_recommender(epochs=1).fit(make_news_log(), refit=False, out=directory)
    return directory


def get_top_items(model, request, **options):
    return set(model.recommend(request, k=5, **options)["item_id"].to_pylist())


def test_default_split_is_by_time_and_records_its_cuts(news_run):
    metrics = Recommender.load(news_run).metrics
    cuts = {name: metrics["protocol"][name] for name in ("validation_from", "test_from")}
    assert metrics["protocol"]["split"] == "time"
    assert pd.Timestamp(cuts["test_from"]).timestamp() == np.sort(make_news_log().timestamp)[int(0.9 * 48 * 120)]
    assert make_recommender(epochs=1, **cuts).fit(make_news_log(), refit=False).metrics["test"] == metrics["test"]
    assert metrics["test"]["ndcg@10"] > metrics["baselines"]["recent_popularity"]["test"]["ndcg@10"]
    assert (
        metrics["baselines"]["trending"]["test"]["hr@20"] > metrics["baselines"]["recent_popularity"]["test"]["hr@20"]
    )


def test_evaluate_reproduces_test_metrics_with_live_popularity(news_run):
    model = Recommender.load(news_run)
    results = model.evaluate(make_news_log())
    assert results["test"] == pytest.approx(model.metrics["test"])
    for name in ("popularity", "markov", "trending"):
        assert results["baselines"][name]["test"] == pytest.approx(model.metrics["baselines"][name]["test"])


def test_events_at_or_after_a_target_do_not_change_its_metrics(news_run):
    model = Recommender.load(news_run)
    log = make_news_log().query(f"timestamp < {START_TIME + 44 * HOUR}")
    time = START_TIME + 44 * HOUR
    # A target that is nowhere near the top, and that crowds of new users then click at the same time and later.
    log = pd.concat([log, pd.DataFrame({"user_id": log.user_id.unique()[-200:], "item_id": 239, "timestamp": time})])
    crowd = pd.DataFrame(
        {"user_id": 10_000 + np.arange(900), "item_id": 239, "timestamp": time + np.arange(900) // 300}
    )
    expected, actual = (model.evaluate(events) for events in (log, pd.concat([log, crowd])))
    assert actual["test"]["hr@1"] == pytest.approx(expected["test"]["hr@1"], abs=0.02)
    assert actual["baselines"]["trending"]["test"]["hr@1"] < 0.2


@pytest.mark.parametrize(
    "log, reason",
    [
        (
            to_event_columns({user: [[item] for item in items] for user, items in make_cyclic_log().items()}),
            "restart for each user",
        ),
        (make_event_frame(users=12), "targets of only"),
    ],
)
def test_default_split_falls_back_and_says_why(log, reason):
    metrics = make_recommender(epochs=1).fit(log, refit=False).metrics
    assert metrics["protocol"]["split"] == "last_visit"
    assert any(reason in note for note in metrics["notes"])


def test_last_visit_split_reports_future_training_events():
    notes = make_recommender(epochs=1, split="last_visit").fit(make_news_log(range(8)), refit=False).metrics["notes"]
    assert any("later than a test target" in note for note in notes)


def test_lists_follow_request_time_and_refresh(news_run):
    model = Recommender.load(news_run)
    old_user = {"user_id": [0], "item_id": [1], "timestamp": [START_TIME]}
    for request in ({"new": []}, old_user):
        assert get_top_items(model, request, at=START_TIME + 30 * HOUR) <= set(range(125, 150))
        assert get_top_items(model, request) <= set(range(190, 220))
    model.partial_fit(make_news_log(range(60)), epochs=0)
    for request in ({"new": []}, old_user):
        assert get_top_items(model, request) <= set(range(265, 300))
    assert get_top_items(model, {"new": []}, at=START_TIME + 9 * DAY_SECONDS) == get_top_items(model, {"new": []})


def test_refit_does_not_penalize_trending_items():
    model = make_recommender(epochs=2).fit(make_news_log())
    assert get_top_items(model, {"user_id": [0], "item_id": [1], "timestamp": [START_TIME]}) <= set(range(225, 240))

"""Timestamps and event types as inputs. Each log has a pattern that cannot be learned without them."""

import numpy as np
import pandas as pd
import pytest
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_recommender

from seqrec import SeqrecError, read_interactions
from seqrec.models import MODELS

TRAINING_SETTINGS = {
    "epochs": 14,
    "patience": 0,
    "averaging": 0,
    "counts": False,
    "remove_seen": False,
    "dropout": 0.0,
    "split": "last_visit",
}


def make_time_and_type_log(user_count=250):
    """Item 0 occurs after a minute or a day, as a view or a purchase. Both determine which of items 1 to 4 follows."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(user_count):
        time = START_TIME
        for is_late, is_purchase in rng.integers(2, size=(3 + user % 4, 2)):
            time += DAY_SECONDS if is_late else 60
            rows += [
                (user, 0, time, "Buy" if is_purchase else "view"),
                (user, 1 + is_late + 2 * is_purchase, time + 5, "view"),
            ]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "kind"])


@pytest.mark.parametrize("name", MODELS)
def test_event_inputs_are_enabled_by_default_and_optional(name):
    frame = make_time_and_type_log()
    bert4rec_settings = {"last_mask_share": 1, "positions": "learned", "learning_rate": 3e-3, "epochs": 80}
    overrides = bert4rec_settings if name == "bert4rec" else {}
    model = make_recommender(name, **TRAINING_SETTINGS | {"epochs": 30} | overrides, loss="ce").fit(
        read_interactions(frame, kind_column="kind"), refit=False
    )
    assert model.settings.kinds == ("buy", "view") and model.metrics["test"]["hr@1"] > 0.9
    inputs = frame[frame.user_id.duplicated(keep="last")]
    targets = frame.groupby("user_id").item_id.last().to_numpy()
    for dropped_column, get_recoverable_bit in (("kind", lambda x: x % 2), ("timestamp", lambda x: x > 2)):
        recommended = model.recommend(inputs.drop(columns=dropped_column), 1)["item_id"].to_numpy()
        assert np.mean((recommended > 0) & (get_recoverable_bit(recommended) == get_recoverable_bit(targets))) > 0.7


def test_model_without_gaps_ignores_times():
    assert (
        make_recommender(**TRAINING_SETTINGS, gaps=False)
        .fit(make_time_and_type_log(), refit=False)
        .metrics["test"]["hr@1"]
        < 0.4
    )


def test_model_without_request_time_ignores_target_time():
    assert make_recommender(**TRAINING_SETTINGS).fit(make_event_frame(300), refit=False).metrics["test"]["hr@1"] < 0.62


def test_recommend_is_invariant_to_unix_time_unit():
    frame = make_event_frame()
    model = make_recommender().fit(frame, refit=False)
    for times in (frame.timestamp * 1000, pd.to_datetime(frame.timestamp, unit="s")):
        assert model.recommend(frame.assign(timestamp=times)).equals(model.recommend(frame))


def test_target_kinds_restrict_predictions():
    frame = make_event_frame(300)
    model = make_recommender(**TRAINING_SETTINGS, target_kinds="PURCHASE").fit(
        read_interactions(frame, kind_column="kind"), refit=False
    )
    assert model.metrics["protocol"]["target_kinds"] == ("purchase",)
    # Of the two items that may follow, at most one is bought.
    assert model.metrics["test"]["hr@1"] > 0.9


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"request_time": True}, "request_time would do nothing: the log has no times"),
        ({"gaps": True}, "the log has no times"),
        ({"target_kinds": "buy"}, "Read it with a kind_column"),
        ({"text_model": "none"}, "no item table"),
    ],
)
def test_fit_rejects_inputs_missing_from_log(settings, message):
    with pytest.raises(SeqrecError, match=message):
        make_recommender(**settings).fit(make_cyclic_log())

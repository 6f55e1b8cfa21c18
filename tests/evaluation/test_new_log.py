"""`evaluate` scores the events that were used for neither training nor validation."""

from dataclasses import replace

import numpy as np
import pytest
from logs import make_basket_visits, make_cyclic_log, make_recommender, to_event_columns

from seqrec import Recommender, SeqrecError, read_interactions
from seqrec.storage.event_index import EventState

LOG = make_cyclic_log(100)


@pytest.fixture(scope="module")
def held_out():
    return make_recommender(epochs=10, averaging=0).fit(LOG, refit=False)


@pytest.fixture(scope="module")
def refitted():
    return make_recommender(epochs=1).fit(LOG)


def to_format1(recommender):
    index = recommender._bundle.event_index
    trained = {
        name: getattr(index, name)[index.states == EventState.TRAINED] for name in ("pairs", "time_keys", "states")
    }
    converted = Recommender()
    index = index._replace(**trained, by_visit=None, lacks_validation=True)
    converted._trained_bundle = replace(recommender._bundle, event_index=index)
    return converted


def test_evaluate_on_training_log_reproduces_metrics(held_out):
    metrics = held_out.evaluate(LOG)
    assert metrics["test"] == held_out.metrics["test"]
    assert metrics["baselines"] == {name: {"test": x["test"]} for name, x in held_out.metrics["baselines"].items()}
    assert held_out.evaluate(LOG, protocol="uniform100")["protocol"]["ranking"] == "uniform100"


def test_evaluate_scores_only_users_with_new_events(refitted):
    newer_log = LOG | {user: [*LOG[user], 0, 1] for user in range(30)} | {"new": [3, 4, 5]}
    metrics = refitted.evaluate(newer_log)
    known_count = sum(map(len, LOG.values()))
    assert metrics["events"] == {"all": known_count + 63, "scored": 62, "trained_or_chosen_on": known_count}
    assert metrics["users"]["test"] == 31
    assert refitted.evaluate(newer_log, split="leave_one_out")["events"]["scored"] == 31


@pytest.mark.parametrize("convert", [lambda recommender: recommender, to_format1], ids=["new", "format 1"])
def test_validation_events_are_not_scored(held_out, convert, tmp_path):
    convert(held_out).save(tmp_path)
    recommender = Recommender.load(tmp_path)
    with pytest.raises(SeqrecError, match="trained or chosen on"):
        recommender.evaluate({user: items[:-1] for user, items in LOG.items()})
    assert recommender.evaluate(LOG | {0: LOG[0][:-1], 1: LOG[1][:3]})["events"]["scored"] == 98


def test_unknown_items_are_misses(held_out):
    metrics = held_out.evaluate({"a": [2, 3], "b": [2, "?"], "c": ["?", 3]})
    assert (metrics["test"]["hr@10"], metrics["users"]["counted_as_misses"]) == (1 / 3, 2)
    assert held_out.evaluate(to_event_columns({"b": [[2], ["?"]]}) | {"item_id": ["2", "?"]})["test"]["hr@20"] == 0


def test_unknown_item_counts_towards_visit_size():
    recommender = make_recommender(epochs=1).fit(to_event_columns(make_basket_visits(50)))
    metrics = recommender.evaluate(to_event_columns({"new": [[3], [2, "?", 2, "!"]]}), cutoffs=[150])
    assert metrics["test"]["recall@150"] == pytest.approx(1 / 3)


def test_new_orders_are_scored_as_visits():
    orders = make_basket_visits(50, orders=6)
    recommender = make_recommender(epochs=1).fit(
        to_event_columns({user: visits[:4] for user, visits in orders.items()})
    )
    assert recommender.evaluate(to_event_columns(orders))["targets"]["test"] == {
        "visits": 100,
        "events": 300,
        "tied_share": 0,
    }
    assert recommender.evaluate(to_event_columns(orders), test_from=5)["events"]["scored"] == 150
    untimed = recommender.evaluate(read_interactions(to_event_columns(orders)).histories())
    assert untimed["protocol"]["split"] == "leave_one_out" and "has no times" in untimed["notes"][-1]


def test_repeated_item_is_new_in_log_of_recent_events():
    def make_log(start, end, unit=1):
        times = np.arange(start, end)
        return {"user": [1] * len(times), "item": times % 3, "time": (1_700_000_000 + times) * unit}

    recommender = make_recommender(epochs=1).fit(make_log(0, 12))
    assert recommender.evaluate(make_log(9, 16))["events"]["scored"] == 4
    for same_events in (make_log(0, 12, unit=1000), make_log(0, 9, unit=1000)):
        with pytest.raises(SeqrecError, match="nothing to evaluate"):
            recommender.evaluate(same_events)
    assert recommender.evaluate(make_log(3, 15))["events"]["scored"] == 3


def test_format1_model_is_not_scored_on_collapsed_repeats():
    raw = {user: [items[0], items[0], *items, items[0]] for user, items in LOG.items()}
    recommender = to_format1(make_recommender(epochs=1).fit(read_interactions(raw, collapse_repeats=True)))
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        recommender.evaluate(raw)


def test_evaluate_skips_past_events_removed_by_k_core():
    raw = {user: [items[0], 100 + user, *items[1:]] for user, items in LOG.items()}
    recommender = make_recommender(epochs=1).fit(read_interactions(raw, k_core=2), refit=False)
    assert recommender.evaluate(raw)["test"] == recommender.metrics["test"]

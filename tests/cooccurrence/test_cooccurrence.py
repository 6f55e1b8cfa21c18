"""The co-occurrence features, and their independence of the test events."""

from collections import Counter

import numpy as np
import pytest
import torch
from logs import make_cyclic_log, make_event_frame, make_item_features, make_random_log, make_recommender

from seqrec import Recommender, read_interactions
from seqrec.config.settings import Settings
from seqrec.cooccurrence import tables as tables_module
from seqrec.cooccurrence.features import Cooccurrence
from seqrec.data.histories import Histories


def test_neighbours_match_naive_count(monkeypatch):
    monkeypatch.setattr(tables_module, "_EVENTS_PER_PASS", 100)
    log = read_interactions({user: np.random.default_rng(user).integers(150, size=40).tolist() for user in range(120)})
    expected = Counter()
    for items in np.split(log.items, log.offsets[1:-1]):
        for position, item in enumerate(items):
            for distance, later in enumerate(items[position + 1 : position + 11], 1):
                expected[item, later, 0] += distance == 1
                expected[item, later, 1] += distance**-0.5
                expected[later, item, 2] += distance**-0.5
    tables = tables_module.count_cooccurrences(Histories.from_log(log), 150, Settings(device="cpu"))
    assert tables.offsets.diff().max() == tables_module.MAX_NEIGHBOURS
    for item in range(150):
        span = slice(*tables.offsets[item : item + 2])
        expected_strengths = np.array(
            [[expected[item, other, relation] for relation in range(3)] for other in range(150)]
        )
        assert tables.strengths[span].numpy() == pytest.approx(expected_strengths[tables.neighbours[span]], rel=1e-5)
        priorities = expected_strengths[:, 1] + expected_strengths[:, 2] / 2
        assert priorities[tables.neighbours[span]].min() >= np.delete(priorities, tables.neighbours[span]).max() - 1e-5


def test_recent_popularity_uses_only_earlier_events():
    frame = make_event_frame(items=400)
    log = read_interactions(frame)
    tables = tables_module.count_cooccurrences(Histories.from_log(log), log.num_items, Settings(device="cpu"))
    first_times = frame.groupby("item_id").timestamp.min().to_numpy()
    popular_items = tables.popular_items.numpy()
    assert ((first_times[popular_items] < tables.timestamps.numpy()[:, None, None]) | (popular_items < 0)).all() and (
        popular_items[-1] >= 0
    ).all()


@pytest.mark.parametrize("split", ["last_visit", "time"])
def test_held_out_events_affect_no_weight_table_or_feature(split):
    frame = make_event_frame()
    is_test_event = ~frame.user_id.duplicated(keep="last")
    settings = {"split": split, "device": "cpu", "request_time": True}
    if split == "time":
        cutoff = int(frame.timestamp.quantile(0.9))
        is_test_event = frame.timestamp >= cutoff
        settings["test_from"] = cutoff
    perturbed_frame = frame.copy()
    perturbed_frame.loc[is_test_event, ["item_id", "kind"]] = 3, "view"
    perturbed_frame.loc[is_test_event, "timestamp"] += 5000
    logs = (read_interactions(x, kind_column="kind") for x in (frame, perturbed_frame))
    original, perturbed = (
        make_recommender(**settings).fit(log, items=make_item_features(), refit=False) for log in logs
    )
    assert original.metrics["test"] != perturbed.metrics["test"]
    assert all(
        original.metrics[name] == perturbed.metrics[name] for name in ("validation", "count_weights", "settings")
    )
    torch.testing.assert_close(
        *((x.model.state_dict(), x._bundle.cooccurrence.tables) for x in (original, perturbed)), rtol=0, atol=0
    )


def test_repeat_features_improve_on_network(tmp_path):
    rng = np.random.default_rng(0)
    log = {user: rng.choice(rng.permutation(300)[:3], 12).tolist() for user in range(200)}
    model = make_recommender(epochs=1, dim=4, heads=1).fit(log, refit=False, out=tmp_path)
    assert model.metrics["test"]["hr@5"] > 0.95 > 0.6 > model.metrics["network"]["test"]["hr@5"]
    assert any("validation events" in note for note in model.metrics["notes"])
    loaded = Recommender.load(tmp_path)
    assert loaded.evaluate(log)["test"] == model.metrics["test"]
    assert set(loaded.recommend({"u": [7, 8, 7, 9]}, 3)["item_id"].to_pylist()) == {7, 8, 9}


@pytest.mark.parametrize("protocol", ["full", "uniform100"])
def test_metrics_match_recommended_lists(protocol):
    log = make_cyclic_log(items=60)
    model = make_recommender(protocol=protocol, epochs=1, learning_rate=1e-3).fit(log, refit=False)
    assert model.metrics["count_weights"]
    top = model.recommend({user: items[:-1] for user, items in log.items()}).to_pylist()
    gains = [1 / np.log2(1 + row["rank"]) for row in top if row["item_id"] == log[row["user_id"]][-1]]
    assert model.metrics["test"]["ndcg@10"] == pytest.approx(sum(gains) / len(log))


def test_uninformative_cooccurrence_is_dropped():
    assert "count_weights" not in make_recommender().fit(make_random_log(300), refit=False).metrics


def test_negative_popularity_weight_does_not_favour_new_items():
    tables = tables_module.count_cooccurrences(
        Histories.from_log(read_interactions({0: [0] * 9 + [1] * 19})), 3, Settings(device="cpu")
    )
    bias = Cooccurrence(tables, (), {"popularity": -2.0, "popularity_floor": np.log(10)}).bias
    assert bias[2] == bias[0] > bias[1]


def test_paper_preset_disables_cooccurrence_and_event_inputs():
    model = Recommender(preset="paper", epochs=1).fit(
        read_interactions(make_event_frame(), kind_column="kind"), refit=False
    )
    assert "network" not in model.metrics and not list(model.model.event_inputs.parameters())

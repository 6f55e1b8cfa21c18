"""User and item vectors for an index."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from logs import DAY_SECONDS, START_TIME, make_event_frame, make_item_features, make_recommender

from seqrec.models import MODELS


def to_matrix(table):
    return np.array(table["vector"].to_pylist())


@pytest.mark.parametrize("name", MODELS)
def test_vector_dot_products_equal_network_scores(name):
    frame = make_event_frame(users=60)
    recommender = make_recommender(name, counts=False, request_time=True, remove_seen=False, max_len=8, epochs=1)
    recommender.fit(frame, items=make_item_features(45), refit=False)
    at = START_TIME + 7 * DAY_SECONDS
    users = recommender.encode_users(frame, at=at)
    items = recommender.get_item_vectors()
    assert items["item_id"].to_pylist() == recommender.item_ids.to_pylist()
    assert users["user_id"].to_pylist() == list(range(60))
    expected = recommender.recommend(frame, 45, at=at).to_pandas().pivot(columns="item_id", index="user_id")["score"]
    expected = expected[items["item_id"].to_pylist()].to_numpy()
    assert to_matrix(users) @ to_matrix(items).T == pytest.approx(expected, abs=1e-4)
    assert to_matrix(recommender.encode_users(frame, at=at + 99 * DAY_SECONDS)) != pytest.approx(to_matrix(users))


def test_encode_users_omits_users_without_known_items():
    recommender = make_recommender(epochs=1).fit(make_event_frame(users=30), refit=False)
    assert recommender.encode_users({"a": [999], "b": [999, 1], "c": []})["user_id"].to_pylist() == ["b"]
    empty = recommender.encode_users({"a": [999]})
    assert len(empty) == 0 and empty.schema.field("vector").type.list_size == 16


def test_item_vectors_do_not_alias_weights():
    recommender = make_recommender(epochs=1).fit(make_event_frame(users=30), refit=False)
    table = recommender.get_item_vectors()
    expected = to_matrix(table)
    recommender.model.items.data.zero_()
    assert (to_matrix(table) == expected).all()


@pytest.mark.parametrize("remove_seen", [False, True])
def test_faiss_retrieval_and_rank_reproduce_recommend(remove_seen, tmp_path, monkeypatch):
    pytest.importorskip("faiss")
    make_event_frame(users=500, items=1000).to_csv(tmp_path / "events.csv", index=False)
    recommender = make_recommender(epochs=8, dim=32, remove_seen=remove_seen)
    recommender.fit(tmp_path / "events.csv", out=tmp_path / "run", refit=False)
    assert recommender.metrics["count_weights"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), str(tmp_path / "events.csv")])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "retrieve_with_faiss.py"))
    # A fifth of the catalogue is retrieved, so unrelated vectors would give about 0.2.
    assert example["overlap"] > 0.85

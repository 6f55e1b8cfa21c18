import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from logs import make_cyclic_log, make_recommender

from seqrec import Recommender, SeqrecError
from seqrec.inference import scorer
from seqrec.models import MODELS


@pytest.fixture(scope="module")
def text_id_run():
    log = {user: [f"{item:03}" for item in items] for user, items in make_cyclic_log(200).items()}
    return make_recommender(epochs=10, averaging=0).fit(log, refit=False), log


@pytest.fixture(scope="module")
def integer_id_model():
    return make_recommender(epochs=1).fit(make_cyclic_log(), refit=False)


def test_recommend_handles_new_users_unknown_items_and_empty_histories(text_id_run):
    recommender, log = text_id_run
    rows = recommender.recommend({"new": ["004", "nope", "005", "6"], "none": [], "only": ["nope"]}, k=2).to_pylist()
    assert [(row["user_id"], row["rank"], row["source"], row["unknown_items"]) for row in rows] == [
        *(("new", rank, "model", 2) for rank in (1, 2)),
        *(("none", rank, "popular", 0) for rank in (1, 2)),
        *(("only", rank, "popular", 1) for rank in (1, 2)),
    ]
    assert rows[0]["item_id"] == "006"
    counts = pd.Series([item for items in log.values() for item in items[:-2]]).value_counts()
    assert rows[2]["score"] == counts.max() == counts[rows[2]["item_id"]]


def test_recommend_applies_remove_seen_and_allow(text_id_run):
    recommender, _ = text_id_run
    unfiltered = recommender.recommend({"u": ["004", "005"]}, k=999)
    assert set(unfiltered["item_id"].to_pylist()) == {f"{item:03}" for item in range(40)} - {"004", "005"}
    assert unfiltered["score"].to_pylist() == sorted(unfiltered["score"].to_pylist(), reverse=True)
    allowed = recommender.recommend({"u": ["004", "005"], "v": []}, allow=["005", "030", "nope"])
    assert sorted(allowed["item_id"].to_pylist()) == ["005", "030", "030"]
    assert len(recommender.recommend({})) == 0


@pytest.mark.parametrize(
    "make_collection", [list, set, iter, np.array, pd.Series, pl.Series, pa.array, lambda ids: pa.chunked_array([ids])]
)
@pytest.mark.parametrize("ids", [[3, 5, 99], ["3", "5", "x"]], ids=str)
def test_allow_accepts_any_id_collection(integer_id_model, make_collection, ids):
    assert set(integer_id_model.recommend({"u": [1]}, allow=make_collection(ids))["item_id"].to_pylist()) == {3, 5}


@pytest.mark.parametrize(
    "allow, message",
    [
        (pd.DataFrame({"item_id": [1, 2]}), "not DataFrame. Pass the one column"),
        (pl.DataFrame({"item_id": [1, 2]}), "not DataFrame. Pass the one column"),
        (pa.table({"item_id": [1, 2]}), "not Table"),
        ({"item_id": [2, 3]}, "not a table. Pass the one column"),
        (["one", "two"], "none of the 2 ids in allow, such as 'one'. Its ids look like 0"),
        (["1.5"], "none of the 1 ids"),
        ([1.0], "must be text or an integer, not 1.0"),
        (np.ones(40, bool), "not True"),
        (1.5, "not float"),
    ],
)
def test_allow_rejects_values_that_cannot_match(integer_id_model, allow, message):
    with pytest.raises(SeqrecError, match=message):
        integer_id_model.recommend({"u": [1]}, allow=allow)


def test_recommend_limits_k_to_allowed_item_count(integer_id_model, monkeypatch):
    requested_ks = []
    original = scorer.top_k_items
    monkeypatch.setattr(
        scorer, "top_k_items", lambda *args, **kwargs: requested_ks.append(args[2]) or original(*args, **kwargs)
    )
    assert len(integer_id_model.recommend({"u": [1], "v": []}, k=10**6, allow=[2, 3, 4])) == 6
    assert requested_ks == [3, 3]
    assert len(integer_id_model.recommend({"u": [1]}, allow=[])) == 0


def test_fit_keeps_seen_items_on_log_with_repeats():
    recommender = make_recommender(epochs=6).fit(
        {user: [user % 9, 9 + user % 7] * 4 for user in range(200)}, refit=False
    )
    assert recommender.metrics["protocol"]["remove_seen"] is False
    assert recommender.metrics["test"]["hr@5"] > 0.9


def test_similar_items_match_cosine_similarity(text_id_run):
    recommender, _ = text_id_run
    table = recommender.model.table.detach()
    cosines = torch.cosine_similarity(table[7], table).index_fill(0, torch.tensor(7, device=table.device), -2).topk(3)
    actual = recommender.similar_items(["007", "001"], k=3).to_pydict()
    assert actual["query_id"] == ["007"] * 3 + ["001"] * 3
    assert actual["item_id"][:3] == [f"{item:03}" for item in cosines.indices]
    assert actual["score"][:3] == pytest.approx(cosines.values.tolist(), abs=1e-5)
    with pytest.raises(SeqrecError, match="no item 7"):
        recommender.similar_items(7)
    with pytest.raises(SeqrecError, match="an item id or a list of them, not NoneType"):
        recommender.similar_items(None)
    assert len(recommender.similar_items([])) == 0


def test_refit_learns_newest_events_and_keeps_held_out_metrics():
    log = {user: [*items, 50, 51] for user, items in make_cyclic_log().items()}
    held_out, refitted = (
        make_recommender(epochs=8, patience=0, device="cpu").fit(log, refit=refit) for refit in (False, True)
    )
    assert refitted.metrics["test"] == held_out.metrics["test"]
    assert [x.recommend({"u": [3, 4, 50]}, 1)["item_id"].to_pylist() == [51] for x in (held_out, refitted)] == [
        False,
        True,
    ]
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        refitted.evaluate(log)
    assert refitted.evaluate({user: [*items, items[0]] for user, items in log.items()})["users"]["test"] == 100


@pytest.mark.parametrize("name", MODELS)
def test_loaded_model_recommends_same_items_with_integer_ids(name, tmp_path):
    events = [(user, 2**63 - 50 + item) for user, items in make_cyclic_log().items() for item in items]
    frame = pd.DataFrame(events, columns=["User ID", "Item ID"])
    rng_state = torch.get_rng_state()
    recommender = make_recommender(name, epochs=1).fit(frame)
    recommender.save(tmp_path / "model")
    actual = Recommender.load(tmp_path / "model", device="cpu").recommend(frame)
    expected = recommender.recommend(frame)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert actual.schema.field("item_id").type == actual.schema.field("user_id").type == pa.int64()
    assert actual["item_id"].equals(expected["item_id"])
    assert actual["score"].to_pylist() == pytest.approx(expected["score"].to_pylist(), abs=1e-4)


def test_fit_trains_on_log_too_short_to_split():
    recommender = Recommender(dim=8).fit({user: [user % 5, 5 + user % 5] for user in range(30)})
    assert (recommender.metrics["test"], recommender.metrics["users"]["trained_on_only"]) == ({}, 30)
    assert len(recommender.recommend({"u": [1]}, 3)) == 3
    with pytest.raises(SeqrecError, match="nothing to train on"):
        Recommender().fit({1: [1], 2: [2]})


def test_recommender_rejects_invalid_calls(text_id_run):
    with pytest.raises(SeqrecError, match="not trained yet"):
        Recommender().recommend({})
    with pytest.raises(SeqrecError, match="k must be"):
        text_id_run[0].recommend({}, k=0)
    with pytest.raises(SeqrecError, match="dim cannot change"):
        text_id_run[0].evaluate({}, dim=3)

"""`partial_fit`, and the callback of `fit`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_item_features, make_recommender

from seqrec import Recommender, SeqrecError, read_interactions
from seqrec.models import MODELS
from seqrec.training import trainer


def get_top_item(model, *history):
    return model.recommend({"u": list(history)}, 1)["item_id"][0].as_py()


def make_new_item_histories(users=150):
    """Return histories of new users over ten new, consecutive items."""
    return {f"new {user}": [100 + item for item in items[:6]] for user, items in make_cyclic_log(users, 10).items()}


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("saved")
    make_recommender(epochs=10, patience=0, averaging=0, counts=False).fit(make_cyclic_log(300)).save(run_directory)
    return run_directory


@pytest.mark.parametrize("is_full_log", [False, True], ids=["new events", "full log"])
def test_partial_fit_learns_new_items_and_retains_old_patterns(saved_directory, is_full_log):
    model = Recommender.load(saved_directory)
    original_ids = model.item_ids.to_pylist()
    assert (
        model.partial_fit(make_new_item_histories() | (make_cyclic_log(300) if is_full_log else {}), epochs=10) is model
    )
    assert model.item_ids.to_pylist() == [*original_ids, *range(100, 110)]
    assert [get_top_item(model, item - 1, item) for item in range(101, 109)] == list(range(102, 110))
    assert np.mean([get_top_item(model, item - 1, item) == item + 1 for item in range(1, 39)]) > 0.9
    with pytest.raises(SeqrecError, match="nothing to learn"):
        model.partial_fit(make_new_item_histories())


@pytest.mark.parametrize("name", MODELS)
def test_partial_fit_adds_items_with_event_types_and_features(name, tmp_path):
    frame = make_event_frame()
    old = frame[frame.timestamp < START_TIME + 5 * DAY_SECONDS]
    today = frame[frame.timestamp >= START_TIME + 5 * DAY_SECONDS].copy()
    today.loc[today.item_id == 7, "item_id"] = 41
    model = make_recommender(name).fit(read_interactions(old, kind_column="kind"), items=make_item_features())
    full_log = pd.concat([old, today])
    expected = model.evaluate(full_log)
    model.partial_fit(full_log, make_item_features(43), out=tmp_path)
    (report,) = model.metrics["updates"]
    assert (report["before"], report["new_events"], report["new_items"]) == (expected, len(today), 3)
    assert model.model.table[42].abs().sum() > 0 == model.model.items[42].abs().sum()
    assert Recommender.load(tmp_path).recommend(full_log).equals(model.recommend(full_log))
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        model.evaluate(full_log)


def test_partial_fit_counts_all_events_from_incremental_or_full_log():
    frame = make_event_frame(items=20).drop(columns="timestamp")
    old = frame[frame.user_id < 90]
    new = frame[frame.user_id >= 90]
    results = [make_recommender().fit(old).partial_fit(log)._bundle.cooccurrence.tables for log in (new, frame)]
    for tables in results:
        assert tables.totals.tolist() == frame.item_id.value_counts().sort_index().tolist()
    torch.testing.assert_close(*(tables.strengths.sum(0) for tables in results))


def test_held_out_events_are_new_without_refit():
    model = make_recommender().fit(make_cyclic_log(), refit=False).partial_fit(make_cyclic_log())
    assert model.metrics["updates"][0]["new_events"] == 200


def test_failed_partial_fit_leaves_model_and_directory_unchanged(saved_directory, tmp_path, monkeypatch):
    run_directory = shutil.copytree(saved_directory, tmp_path / "run")
    model = Recommender.load(run_directory)
    expected = model.recommend(make_cyclic_log())
    original = trainer.Trainer.train_epoch

    def train_and_interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with pytest.raises(SeqrecError, match="already holds a run"):
        model.partial_fit(make_new_item_histories(), out=run_directory)
    monkeypatch.setattr(trainer.Trainer, "train_epoch", train_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(make_new_item_histories(), out=run_directory, overwrite=True)
    assert all(x.recommend(make_cyclic_log()).equals(expected) for x in (model, Recommender.load(run_directory)))
    with pytest.raises(SeqrecError, match="dim cannot change"):
        model.partial_fit(make_new_item_histories(), dim=8)


@pytest.mark.parametrize("directory", sorted((Path(__file__).parents[1] / "formats").iterdir()), ids=lambda x: x.name)
def test_partial_fit_accepts_every_stored_format(directory, tmp_path):
    model = Recommender.load(directory)
    old = model.item_ids.to_pylist()
    log = {f"new {user}": [old[user % 3], old[3], "a", "b"] for user in range(50)}
    model.partial_fit(log, epochs=30, batch_size=16, out=tmp_path)
    loaded = Recommender.load(tmp_path)
    assert loaded.item_ids.to_pylist() == [*map(str, old), "a", "b"]
    assert "b" in loaded.recommend({"u": [old[0], old[3], "a"]}, 2)["item_id"].to_pylist()


def test_on_epoch_receives_each_entry_and_can_stop_training():
    entries = []
    model = make_recommender(epochs=9).fit(
        make_cyclic_log(), refit=False, on_epoch=lambda entry: entries.append(entry) or entry["epoch"] == 3
    )
    assert entries == model.history and len(entries) == 3 and model.metrics["test"]
    assert len(make_recommender().fit(make_cyclic_log(), refit=False, on_epoch=lambda entry: entry).history) == 2

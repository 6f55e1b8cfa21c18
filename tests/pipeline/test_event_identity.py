"""An update learns each event exactly once, whatever the order, overlap and time format of its logs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from logs import DAY_SECONDS, START_TIME, make_cyclic_log, make_event_frame, make_item_features, make_recommender

from seqrec import Recommender, SeqrecError, read_interactions
from seqrec.cli.main import main
from seqrec.data.hashing import mix_bits, unmix_bits
from seqrec.models import SASRec

USERS = 50


def make_day(day, item_count=8, events_per_user=6):
    """A small catalogue, so that most events repeat an item of an earlier day."""
    rng = np.random.default_rng(day)
    count = USERS * events_per_user
    times = START_TIME + day * DAY_SECONDS + rng.permutation(DAY_SECONDS)[:count]
    return pd.DataFrame(
        {"user_id": np.arange(count) % USERS, "item_id": rng.integers(item_count, size=count), "time": times}
    )


def fit_small(log, refit=True, **settings):
    return make_recommender(epochs=1, dim=8, **settings).fit(log, refit=refit)


def count_new_events(model, log, **options):
    return model.partial_fit(log, **{"epochs": 1} | options).metrics["updates"][-1]["new_events"]


def to_dates(frame):
    return frame.assign(time=pd.to_datetime(frame.time, unit="s"))


YEAR_AHEAD = pd.DataFrame({"user_id": [0], "item_id": [0], "time": [START_TIME + 365 * DAY_SECONDS]})
EVEN_USERS = make_day(2).query("user_id % 2 == 0")
ODD_USERS = make_day(2).query("user_id % 2 == 1")
DATE_ONLY = make_day(2).drop_duplicates(["user_id", "item_id"]).assign(time=START_TIME + 2 * DAY_SECONDS)


@pytest.mark.parametrize(
    "first_update, second_update",
    [
        (make_day(3), make_day(2)),
        (pd.concat([make_day(2), YEAR_AHEAD]), make_day(3)),
        (make_day(2), to_dates(make_day(3))),
        (EVEN_USERS, ODD_USERS),
        (DATE_ONLY[::2], DATE_ONLY[1::2]),
    ],
    ids=["late day", "time a year ahead", "dates after seconds", "user shards", "one date twice"],
)
def test_partial_fit_counts_every_new_event(first_update, second_update):
    model = fit_small(pd.concat([make_day(0), make_day(1)]))
    assert count_new_events(model, first_update) == len(first_update)
    assert count_new_events(model, second_update) == len(second_update)


@pytest.mark.parametrize("seed", range(4))
def test_partial_fit_learns_any_sharding_once(seed, tmp_path):
    rng = np.random.default_rng(seed)
    events = pd.concat([make_day(day, 3 + 5 * seed, 3) for day in range(3)], ignore_index=True)
    shard_of = rng.integers(4, size=len(events)) if seed % 2 else rng.permutation(4)[np.arange(len(events)) // 113]
    model = fit_small(events[shard_of == 0], refit=seed < 2, split="last_visit")
    learned_count = int(model._bundle.popularity.sum())
    for shard in range(1, 4):
        overlap = (shard_of < shard) & ((rng.random(len(events)) < 0.3) | (shard == 3))
        log = events[(shard_of == shard) | overlap].sample(frac=1, random_state=seed)
        learned_count += count_new_events(model, to_dates(log) if rng.random() < 0.5 else log)
    model.save(tmp_path)
    model = Recommender.load(tmp_path)
    assert learned_count == len(events)
    expected_counts = events.item_id.value_counts()[model.item_ids.to_pylist()]
    assert model._bundle.popularity.tolist() == expected_counts.tolist()
    with pytest.raises(SeqrecError, match="nothing to learn"):
        model.partial_fit(events)
    for log in (events, events[shard_of == 2], events[["user_id", "item_id"]]):
        with pytest.raises(SeqrecError, match="nothing to evaluate"):
            model.evaluate(log)


@pytest.mark.parametrize(
    "change", [lambda time: time + 3600, lambda time: time // DAY_SECONDS * DAY_SECONDS], ids=["zone", "date"]
)
def test_evaluate_recognises_histories_with_other_times(change):
    log = pd.concat([make_day(day) for day in range(3)]).sort_values("time")
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        fit_small(log).evaluate(log.assign(time=change(log.time)))


def test_partial_fit_learns_a_day_that_repeats_the_last():
    assert count_new_events(fit_small(make_day(0)), make_day(0).eval(f"time = time + {DAY_SECONDS}")) == 300


def test_format_2_hashes_migrate_to_entries(tmp_path):
    values = np.random.default_rng(0).integers(2**64, size=100, dtype=np.uint64)
    assert (unmix_bits(mix_bits(values)) == values).all()
    model = Recommender.load(shutil.copytree(Path(__file__).parents[1] / "formats" / "2-refitted", tmp_path / "run"))
    assert model._bundle.event_index.trained_count == model._bundle.popularity.sum()
    days = [{"who": [1, 1], "what": [16, 4], "day": [day, day], "liked": [5, 5]} for day in (8, 7)]
    assert [count_new_events(model, day) for day in days] == [2, 2]


@pytest.mark.parametrize("column, option", [("rating", "min_rating"), ("kind", "kind_column")])
def test_partial_fit_rejects_log_without_filter_column(column, option):
    log = make_event_frame().assign(rating=lambda frame: frame.item_id % 5)
    old = log[log.timestamp < START_TIME + 4 * DAY_SECONDS]
    model = fit_small(read_interactions(old, min_rating=2, kind_column="kind"))
    renamed = log.rename(columns={column: "other"})
    with pytest.raises(SeqrecError, match=option):
        model.partial_fit(renamed)
    reread = model.read(renamed, **{f"{column}_column": "other"})
    assert count_new_events(model, reread) == (log.drop(old.index).rating >= 2).sum()


def test_requests_reject_times_on_another_scale():
    log = make_event_frame()
    serial_numbers = log.assign(timestamp=log.timestamp / DAY_SECONDS + 25_569)
    model = fit_small(log)
    with pytest.raises(SeqrecError, match=r"trained on dates or Unix times.*4524"):
        model.recommend(serial_numbers)
    assert len(model.recommend(model.read(serial_numbers, time_column="none")))
    with pytest.raises(SeqrecError, match="this log has dates"):
        fit_small(serial_numbers).recommend(log.assign(timestamp=pd.to_datetime(log.timestamp, unit="s")))


def test_missing_users_option_is_remembered():
    log = make_day(0).astype({"user_id": object})
    log.loc[::7, "user_id"] = None
    assert fit_small(read_interactions(log, missing_users="drop")).read(log).num_events == log.user_id.count()


class HourlySASRec(SASRec):
    @classmethod
    def event_fields(cls, settings):
        return ("times",)

    def embed(self, batch):
        return super().embed(batch) + (batch.field("times") // 3600 % 24).unsqueeze(1) / 24


def test_partial_fit_trains_raw_time_model_on_new_events_alone():
    model = make_recommender(HourlySASRec, epochs=1).fit(pd.concat([make_day(0), make_day(1)]))
    assert count_new_events(model, make_day(2)) == 300


def test_partial_fit_learns_order_of_new_items():
    old = make_cyclic_log(users=600, items=1200)
    new = {f"new {user}": [1200 + item for item in items] for user, items in make_cyclic_log(400, 30, seed=1).items()}
    model = Recommender(dim=16, blocks=1, counts=False, epochs=8, patience=0, learning_rate=1e-2).fit(old)
    lists = model.partial_fit(new).recommend({item: [1200 + item] for item in range(30)}, k=3).to_pandas()
    assert ((lists.user_id + 1) % 30 + 1200 == lists.item_id).sum() >= 29


def test_refresh_counts_events_once_and_leaves_them_to_train(tmp_path):
    model = fit_small(pd.concat([make_day(0), make_day(1)]), counts=True)
    weights = {name: tensor.clone() for name, tensor in model.model.state_dict().items()}
    assert count_new_events(model, make_day(2, 10), epochs=0) == 300
    assert len(model.item_ids) == 10
    for name, tensor in weights.items():
        assert torch.equal(model.model.state_dict()[name][: len(tensor)], tensor)
    with pytest.raises(SeqrecError, match="nothing to learn"):
        model.partial_fit(make_day(2, 10), epochs=0)
    assert count_new_events(model, make_day(2, 10)) == 300
    assert model._bundle.popularity.sum() == 900


@pytest.mark.parametrize("name, items", [("sasrec", make_item_features()), ("bert4rec", None)])
def test_remove_items_keeps_other_scores(name, items, tmp_path):
    log = make_event_frame()
    model = make_recommender(name, epochs=1, remove_seen=False, split="last_visit").fit(log, items=items)
    assert model.metrics["count_weights"]
    request = log[~log.item_id.isin([3, 17])]
    expected = model.recommend(request, exclude=[3, 17])
    model.save(tmp_path / "old")
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "removed.txt").write_text("3\n17\n")
    options = [f"--warm-start={tmp_path}/old", f"--out={tmp_path}/new", f"--remove-items={tmp_path}/removed.txt"]
    assert main(["train", str(tmp_path / "log.csv"), "--epochs=0", *options]) == 0
    model = Recommender.load(tmp_path / "new")
    actual = model.recommend(request)
    assert actual["item_id"] == expected["item_id"]
    assert actual["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-4)
    new_event = pd.DataFrame({"user_id": [0], "item_id": [17], "timestamp": [START_TIME + 9 * DAY_SECONDS]})
    model.partial_fit(pd.concat([log.drop(columns="kind"), new_event]), epochs=1)
    assert set(range(40)) - set(model.item_ids.to_pylist()) == {3}

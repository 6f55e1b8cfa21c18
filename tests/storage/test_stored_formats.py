"""Files from a released seqrec must load in every later version. Never regenerate a directory under formats/."""

import shutil
from pathlib import Path

import pytest
from logs import make_cyclic_log, make_event_frame

from seqrec import Recommender, SeqrecError, read_interactions

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
LOG = make_cyclic_log(users=12, items=9)


def assert_reproduces_stored_metrics(metrics, recommender):
    """Older releases had no novelty and no long tail."""
    actual = {name: value for name, value in metrics["test"].items() if not name.startswith(("novelty", "long_tail"))}
    assert actual == pytest.approx(recommender.metrics["test"])


@pytest.mark.parametrize(
    "name, items, best_score, next_loss",
    [
        ("1-sasrec", [3, 1, 5], 0.177747, 1.464),
        ("1-bert4rec", [8, 7, 1], 0.098062, 2.197),
        ("1-cadirec", [5, 3, 6], 0.089303, 2.025),
    ],
)
def test_stored_run_recommends_and_resumes_unchanged(name, items, best_score, next_loss, tmp_path):
    recommender = Recommender.load(FORMATS_DIRECTORY / name, device="cpu")
    actual = recommender.recommend({"visitor": [1, 2, 3]}, k=3).to_pydict()
    assert (actual["item_id"], actual["score"][0]) == (items, pytest.approx(best_score, abs=1e-5))
    assert_reproduces_stored_metrics(recommender.evaluate(LOG), recommender)

    run_directory = shutil.copytree(FORMATS_DIRECTORY / name, tmp_path / "run")
    resumed = Recommender(recommender.model_name, epochs=3).fit(LOG, refit=False, out=run_directory, resume=True)
    assert resumed.history[:2] == recommender.history
    assert resumed.history[2]["loss"] == pytest.approx(next_loss, rel=0.05)


def write_tied_log(path, newest_first=False, repeats=False):
    """Write visits of three items with float ids (`3.0`). Ties are sorted by item, unless `newest_first`."""
    rows = []
    for user in range(12):
        for day in range(3):
            items = [
                (user + (2 if repeats else 3) * day + (1 if repeats else 4) * position) % 11 for position in range(3)
            ]
            rows += [f"{user}.0,{item}.0,{day}" for item in (items if newest_first else sorted(items))]
    path.write_text("\n".join(["user,item,time", *(rows[::-1] if newest_first else rows)]))
    return path


@pytest.mark.parametrize(
    "name, log_options, filters, items, next_loss",
    [
        ("1-hashed-ties", {}, {}, ["9.0", "5.0", "6.0"], 2.318),
        ("1-newest-first", {"newest_first": True}, {}, ["5.0", "9.0", "2.0"], 2.245),
        ("1-collapsed-ties", {"repeats": True}, {"collapse_repeats": True, "k_core": 2}, ["6.0", "4.0", "3.0"], 2.336),
    ],
)
def test_format1_run_matches_log_from_current_reader(name, log_options, filters, items, next_loss, tmp_path):
    log = read_interactions(write_tied_log(tmp_path / "log.csv", **log_options), **filters)
    recommender = Recommender.load(FORMATS_DIRECTORY / name, device="cpu")
    assert recommender.recommend({"visitor": ["1", "2"]}, k=3)["item_id"].to_pylist() == items
    metrics = recommender.evaluate(log)
    assert metrics["events"]["scored"] == 12
    assert {key: metrics["test"][key] for key in recommender.metrics["test"]} == pytest.approx(
        recommender.metrics["test"]
    )

    run_directory = shutil.copytree(FORMATS_DIRECTORY / name, tmp_path / "run")
    with pytest.raises(SeqrecError, match="started on other data"):
        Recommender(epochs=3).fit(log.histories(), out=run_directory, resume=True)
    resumed = Recommender(epochs=3).fit(log, out=run_directory, resume=True)
    assert resumed.history[:2] == recommender.history
    assert resumed.history[2]["loss"] == pytest.approx(next_loss, rel=0.01)
    with pytest.raises(SeqrecError, match="nothing to evaluate"):
        resumed.evaluate(log)


def make_rated_visits():
    """Return visits of two items, some rated below `min_rating`. Every seventh user repeats an item."""
    rows = [
        (
            user,
            (user + (0 if user % 7 == 0 and day == 4 else 3 * day) + 20 * position) % 41,
            day,
            (user + day + position) % 9,
        )
        for user in range(42)
        for day in range(6)
        for position in range(2)
    ]
    return dict(zip(("who", "what", "day", "liked"), map(list, zip(*rows, strict=True)), strict=True))


RATING_OPTIONS = {
    "user_column": "who",
    "item_column": "what",
    "time_column": "day",
    "rating_column": "liked",
    "min_rating": 1,
}


@pytest.mark.parametrize(
    "name, items, next_ndcg",
    [("1-time", [9, 23, 6], 0.2916), ("2-sasrec", [6, 9, 23], 0.2561)],
)
def test_stored_run_on_visits_keeps_targets(name, items, next_ndcg, tmp_path, monkeypatch):
    # `next_ndcg` assumes the untruncated stored weight average, plus one epoch.
    monkeypatch.setattr("seqrec.training.weight_average.WeightAverage.truncate", lambda *_: None)
    log = read_interactions(make_rated_visits(), **RATING_OPTIONS)
    recommender = Recommender.load(FORMATS_DIRECTORY / name, device="cpu")
    assert recommender.recommend({"visitor": [1, 2, 3]}, k=3)["item_id"].to_pylist() == items
    assert recommender.evaluate(log)["users"]["test"] == 42

    run_directory = shutil.copytree(FORMATS_DIRECTORY / name, tmp_path / "run")
    unchanged = Recommender().fit(log, refit=False, out=run_directory, resume=True)
    assert_reproduces_stored_metrics(unchanged.metrics, recommender)
    resumed = Recommender(epochs=3).fit(log, refit=False, out=run_directory, resume=True)
    assert resumed.history[2].keys() == recommender.history[1].keys()
    assert resumed.history[2]["validation"]["ndcg@10"] == pytest.approx(next_ndcg, abs=0.02)


def test_stored_model_keeps_reading_options_and_trained_events():
    held_out, refitted = (
        Recommender.load(FORMATS_DIRECTORY / name, device="cpu") for name in ("2-sasrec", "2-refitted")
    )
    assert_reproduces_stored_metrics(held_out.evaluate(make_rated_visits()), held_out)
    assert refitted.recommend({"visitor": [1, 2, 3]}, k=3)["item_id"].to_pylist() == [1, 3, 33]
    recent = {"who": [1] * 4, "what": [16, 16, 4, 5], "day": [5, 6, 6, 6], "liked": [5, 5, 5, 0]}
    assert refitted.evaluate(recent)["targets"]["test"] == {"visits": 1, "events": 2, "tied_share": 0}


def test_format3_run_recommends_evaluates_and_resumes(tmp_path):
    log = make_event_frame(60, items=12)
    recommender = Recommender.load(FORMATS_DIRECTORY / "3-time", device="cpu")
    top = recommender.recommend(log[:5], k=3).to_pydict()
    assert (top["item_id"], top["score"][0]) == ([9, 6, 11], pytest.approx(7.8013, abs=1e-3))
    assert recommender.evaluate(log)["events"] == {"all": 514, "scored": 52, "trained_or_chosen_on": 462}
    directory = shutil.copytree(FORMATS_DIRECTORY / "3-time", tmp_path / "run")
    resumed = Recommender(epochs=3).fit(log, refit=False, out=directory, resume=True)
    assert resumed.history[:2] == recommender.history
    assert resumed.history[2]["loss"] < recommender.history[1]["loss"]

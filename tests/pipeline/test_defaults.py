"""No default depends on a few outlier users, or on the test events."""

from dataclasses import replace

import numpy as np
import pytest
from logs import make_cyclic_log, make_random_log, make_recommender, to_event_columns

from seqrec import Recommender, read_interactions
from seqrec.config.profile import LogProfile
from seqrec.models import SASRec
from seqrec.pipeline.defaults import resolve_settings
from seqrec.pipeline.start import FitOptions, start_run
from seqrec.pipeline.statistics import DatasetStatistics


def make_run_record(log, **settings):
    return start_run(
        read_interactions(log), None, FitOptions(SASRec, "default", settings, False), 1, is_resumable=False
    )[0]


def make_long_random_histories(users):
    rng = np.random.default_rng(0)
    return {user: rng.permutation(200)[:40].tolist() for user in range(users)}


@pytest.mark.parametrize(
    "histories",
    [make_random_log(2000), make_random_log(40), make_long_random_histories(300)],
    ids=["short", "few", "long"],
)
@pytest.mark.parametrize(
    "outlier_history", [[1, 2] * 250, [3] * 60_000, list(range(60_000))], ids=["loop", "one item", "crawler"]
)
def test_outlier_users_change_no_default(histories, outlier_history):
    assert make_run_record(
        histories | {"outlier": outlier_history, "other outlier": outlier_history}
    ) == make_run_record(histories)
    assert make_run_record(histories).settings.remove_seen


@pytest.mark.parametrize(
    "preset, requested, negatives", [("default", {}, 16), ("default", {"loss": "gbce"}, 256), ("paper", {}, 1)]
)
def test_model_default_negatives_apply_only_to_its_loss(preset, requested, negatives):
    assert (
        resolve_settings("cadirec", preset, requested, DatasetStatistics(LogProfile(100, 50, 900, 0.0))).negatives
        == negatives
    )


def test_held_out_events_change_no_default():
    train = {user: [user % 7, 7 + user % 11, 20 + user % 5] for user in range(51_000)}
    new_items, repeats = ({user: [*x, (100 + user) if new else x[0]] for user, x in train.items()} for new in (1, 0))
    assert make_run_record(new_items) == make_run_record(repeats)


def test_short_sessions_with_repeats_keep_seen_items():
    sessions = {user: [user % 20, 20 + user % 17] * 2 for user in range(600)}
    sessions = {user: items[: 2 + user % 3] for user, items in sessions.items()}
    metrics = make_recommender(epochs=5, averaging=0).fit(sessions, refit=False).metrics
    assert not metrics["protocol"]["remove_seen"] and metrics["baselines"]["own_recent"]["test"]["hr@5"] == 1
    assert not make_run_record({user: [1, 2, 1, 2] for user in range(10)}).settings.remove_seen


def make_repeat_histories(share, is_alternating):
    """`share` of the histories end in repeats: of two shared items if `is_alternating`, else of random ones."""
    rng = np.random.default_rng(0)
    log = make_random_log(400, 40)
    for user in range(int(400 * share)):
        log[user] = [40, 41, 40, 41, 40] if is_alternating else [*log[user], *rng.choice(log[user], 2).tolist()]
    return log


@pytest.mark.parametrize("share, is_alternating, remove_seen_expected", [(0.03, False, True), (0.15, True, False)])
def test_validation_selects_remove_seen(share, is_alternating, remove_seen_expected, tmp_path):
    log = make_repeat_histories(share, is_alternating)
    make_recommender(counts=False, epochs=2).fit(log, refit=False, out=tmp_path)
    resumed = make_recommender(counts=False, epochs=4).fit(log, refit=False, out=tmp_path, resume=True)
    forced = {
        x: make_recommender(counts=False, epochs=4, remove_seen=x).fit(log, refit=False).metrics for x in (True, False)
    }
    assert (
        forced[remove_seen_expected]["validation"]["ndcg@10"]
        > forced[not remove_seen_expected]["validation"]["ndcg@10"]
    )
    assert resumed.metrics["test"] == forced[remove_seen_expected]["test"]
    assert (
        Recommender.load(tmp_path).settings.remove_seen
        is remove_seen_expected
        is resumed.metrics["protocol"]["remove_seen"]
    )


def test_single_validation_user_does_not_select_epoch():
    pairs = {user: [user % 30, 30 + user % 30] for user in range(300)}
    recommender = Recommender(dim=16, blocks=1, learning_rate=1e-2).fit(pairs | {"long": [1, 2, 3, 4]}, refit=False)
    assert recommender.metrics["best_epoch"] == 20
    assert recommender.recommend({item: [item] for item in range(30)}, 1)["item_id"].to_pylist() == list(range(30, 60))


def test_too_few_hits_do_not_select_epoch(monkeypatch):
    validation_metrics = iter(
        [(0.03, 0.03), (0, 0), (0, 0), (0, 0), (0.06, 0.02), (0.05, 0.01), (0.05, 0.01), (0.05, 0.01)]
    )
    monkeypatch.setattr(
        "seqrec.pipeline.fit.TrainingRun._validate",
        lambda *_: {
            "protocol": "full",
            "validation": dict(zip(("hr@10", "ndcg@10"), next(validation_metrics), strict=True)),
        },
    )
    metrics = make_recommender(epochs=8, patience=2).fit(make_cyclic_log(), refit=False).metrics
    assert (metrics["best_epoch"], metrics["epochs"]) == (5, 7)


@pytest.mark.parametrize(("gain", "expected_epochs"), [(0.001, 4), (0.01, 8)])
def test_gains_within_noise_do_not_prolong_run(gain, expected_epochs, monkeypatch):
    # With 64 hits, a third of the standard error is about 0.02.
    ndcgs = iter(0.48 + gain * np.arange(8))
    monkeypatch.setattr(
        "seqrec.pipeline.fit.TrainingRun._validate",
        lambda *_: {"protocol": "full", "validation": {"hr@10": 0.64, "ndcg@10": float(next(ndcgs))}},
    )
    metrics = make_recommender(epochs=8, patience=3, counts=False).fit(make_cyclic_log(), refit=False).metrics
    assert (metrics["best_epoch"], metrics["epochs"]) == (expected_epochs, expected_epochs)


def test_outlier_user_does_not_affect_fallback_items(tmp_path):
    make_recommender(epochs=1).fit(make_cyclic_log() | {"outlier": [99] * 500}, out=tmp_path)
    assert 99 not in Recommender.load(tmp_path).recommend({"new": []})["item_id"].to_pylist()


def test_outlier_user_has_unit_weight_in_time_split():
    histories = {user: [[item] for item in items] for user, items in make_cyclic_log().items()}
    log = to_event_columns(histories | {"outlier": [[0], [0]] * 400})
    metrics = make_recommender(epochs=1, validation_from=3, test_from=4, remove_seen=True).fit(log, refit=False).metrics
    assert metrics["targets"]["test"]["visits"] > 1300
    assert metrics["baselines"]["markov"]["test"]["hr@1"] > 0.9


def test_defaults_depend_on_log_statistics():
    def resolve_defaults(items=3000, repeat_rate=0.0, **settings):
        return resolve_settings(
            "sasrec", "default", settings, DatasetStatistics(LogProfile(10**5, items, 10**7, repeat_rate), repeat_rate)
        )

    assert (
        resolve_defaults().loss,
        resolve_defaults().update,
        resolve_defaults().remove_seen,
        resolve_defaults().skip_seen,
    ) == ("ce", "dense", True, True)
    assert (resolve_defaults(10**7).loss, resolve_defaults(10**7).update) == ("sampled_softmax", "rows")
    assert resolve_defaults(10**7, loss="ce").update == "dense"
    assert resolve_defaults(repeat_rate=0.3) == replace(resolve_defaults(), remove_seen=False, skip_seen=False)

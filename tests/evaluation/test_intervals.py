"""Confidence intervals, per-user metrics, list statistics and `seqrec compare`."""

import json
from pathlib import Path

import numpy as np
import pytest
from logs import make_cyclic_log, make_event_frame, make_random_log, make_recommender

from seqrec import Recommender
from seqrec.cli.main import main
from seqrec.evaluation.intervals import compute_difference_interval, compute_mean_interval
from seqrec.evaluation.list_statistics import ListStatistics
from seqrec.runtime.processes import ProcessGroup


def test_mean_interval_matches_agresti_coull():
    # For 10 successes in 100 trials, the centre is 11.9207 / 103.8415.
    assert compute_mean_interval("hr@10", np.arange(100) < 10) == pytest.approx([0.053485, 0.176110], abs=1e-5)
    assert compute_mean_interval("hr@10", np.zeros(50)) == pytest.approx([0, 0.0852], abs=1e-4)


@pytest.mark.parametrize(("user_count", "hit_rate"), [(30, 0.3), (300, 0.01), (3000, 0.1)])
def test_intervals_contain_true_value_in_95_percent_of_samples(user_count, hit_rate):
    rng = np.random.default_rng(0)
    gains = 1 / np.log2(np.arange(2, 12))
    first, second = rng.choice(gains, (2, 600, user_count)) * (rng.random((2, 600, user_count)) < hit_rate)
    means = np.array([compute_mean_interval("ndcg@10", values) for values in first]) - hit_rate * gains.mean()
    differences = np.array([compute_difference_interval("ndcg@10", values) for values in first - second])
    for intervals in (means, differences):
        share = np.mean((intervals[:, 0] <= 0) & (intervals[:, 1] >= 0))
        assert share > 0.93 and (share < 0.975 or user_count < 3000)


def test_list_statistics_match_known_values():
    # Smoothed shares of 1/2, 1/4, 1/8, 1/16 and 1/16. Item 0 is the head.
    statistics = ListStatistics(np.array([7, 3, 1, 0, 0]), (1, 2), user_count=3)
    statistics.add_lists(np.array([0, 1]), np.array([[0, 1], [2, -1]]))
    statistics.add_lists(np.array([0, 2]), np.array([[0, 3], [-1, -1]]))
    per_user, coverage = statistics.summarize(ProcessGroup())
    assert per_user["novelty@2"] == pytest.approx([2, 3, np.nan], nan_ok=True)
    assert per_user["long_tail@1"] == pytest.approx([0, 1, np.nan], nan_ok=True)
    assert per_user["long_tail@2"] == pytest.approx([0.5, 1, np.nan], nan_ok=True)
    assert (coverage["coverage@1"].value, coverage["coverage@2"].value) == (0.4, 0.8)


def test_coverage_interval_matches_spread_over_samples():
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(300):
        statistics = ListStatistics(np.ones(2000, np.int64), (5,), user_count=200)
        statistics.add_lists(np.arange(200), rng.zipf(1.2, (200, 5)) % 2000)
        estimates.append(statistics.summarize(ProcessGroup())[1]["coverage@5"])
    margin = np.mean([interval[1] - value for value, interval in estimates])
    assert 0.9 < margin / (1.96 * np.std([value for value, _ in estimates])) < 1.4


def test_every_test_metric_has_interval_and_per_user_values():
    frame = make_event_frame()
    recommender = make_recommender().fit(frame, refit=False)
    metrics = recommender.metrics
    intervals = metrics["intervals"]
    pairs = [(metrics, intervals), (metrics["network"], intervals["network"])]
    pairs += [(values, intervals["baselines"][name]) for name, values in metrics["baselines"].items()]
    for values, bounds in pairs:
        assert values["test"].keys() == bounds["test"].keys()
        assert all(low - 1e-9 <= values["test"][name] <= high + 1e-9 for name, (low, high) in bounds["test"].items())
    assert "per_user" not in recommender.evaluate(frame)
    result = recommender.evaluate(frame, per_user=True)
    table = result["per_user"].to_pandas().set_index("user_id")
    assert len(table) == result["users"]["test"]
    assert dict(table.mean()) == pytest.approx({k: x for k, x in result["test"].items() if "coverage" not in k})


def test_per_user_metrics_belong_to_their_users():
    log = {f"u{user}": items for user, items in make_random_log().items()}
    recommender = make_recommender(counts=False).fit(log, refit=False)
    top = recommender.recommend({user: items[:-1] for user, items in log.items()}).to_pylist()
    expected = {row["user_id"]: 1 / row["rank"] for row in top if row["item_id"] == log[row["user_id"]][-1]}
    table = recommender.evaluate(log | {"new": [1, 999]}, per_user=True)["per_user"].to_pandas().set_index("user_id")
    assert dict(table["mrr@10"][table["mrr@10"] > 0]) == pytest.approx(expected)
    assert table["hr@10"]["new"] == 0 and np.isnan(table["novelty@10"]["new"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    log = make_cyclic_log()
    make_recommender(counts=False, learning_rate=1e-6, epochs=1).fit(log, out=directory / "untrained", refit=False)
    make_recommender(counts=False, epochs=6).fit(dict(reversed(log.items())), out=directory / "trained")
    make_recommender(epochs=1).fit(log | {0: [*log[0][:-1], log[0][0]]}, out=directory / "other", refit=False)
    make_recommender(epochs=1, protocol="uniform100").fit(log, out=directory / "sampled", refit=False)
    return {path.name: str(path) for path in directory.iterdir()}


def run_compare(capsys, *arguments):
    assert main(["compare", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_compare_reports_paired_differences(runs, capsys, tmp_path):
    Recommender.load(runs["untrained"]).save(tmp_path / "copy")
    rows = run_compare(capsys, runs["untrained"], runs["trained"], str(tmp_path / "copy"), "-k", "5")
    trained, copy = (row for row in rows if row["metric"] == "ndcg@5")
    reference, value = (Recommender.load(runs[name]).metrics["test"]["ndcg@5"] for name in ("untrained", "trained"))
    assert (trained["reference"], trained["value"]) == pytest.approx((reference, value))
    assert 0 < trained["low"] < trained["difference"] == pytest.approx(value - reference)
    assert (trained["result"], copy["result"], copy["difference"]) == ("higher", "within noise", 0)
    # Unpaired, the margin would be several times as large.
    assert copy["high"] < 0.02
    assert main(["compare", runs["trained"], runs["untrained"]]) == 0
    assert "lower" in capsys.readouterr().out


def test_compare_reads_results_of_resumed_refit(runs, capsys):
    expected = run_compare(capsys, runs["untrained"], runs["trained"])
    make_recommender(counts=False, epochs=6).fit(make_cyclic_log(), out=runs["trained"], resume=True)
    assert run_compare(capsys, runs["untrained"], runs["trained"]) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["other"], "99 have the same targets"),
        (["sampled"], "not comparable"),
        (["trained", "-k", "7"], "cutoffs are 1, 5, 10, 20"),
        ([str(Path(__file__).parents[1] / "formats" / "2-sasrec")], "no per-user metrics"),
        (["missing"], "no saved model"),
    ],
)
def test_compare_rejects_runs_that_cannot_be_paired(runs, capsys, arguments, message):
    assert main(["compare", runs["untrained"], *(runs.get(x, x) for x in arguments)]) == 2
    assert message in capsys.readouterr().err

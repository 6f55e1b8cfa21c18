"""Metrics and baselines, compared with a naive implementation that scores one visit at a time."""

from collections import Counter, defaultdict
from itertools import pairwise
from math import log2

import numpy as np
import pytest
import torch
from logs import make_recommender, to_event_columns

from seqrec import read_interactions
from seqrec.config.settings import Settings
from seqrec.cooccurrence import popularity
from seqrec.data.histories import Histories
from seqrec.data.splits import split_log
from seqrec.evaluation import baselines
from seqrec.evaluation.candidates import draw_negatives
from seqrec.evaluation.evaluator import Evaluator
from seqrec.evaluation.metrics import compute_user_metrics
from seqrec.inference import scorer
from seqrec.kernels import MISS
from seqrec.models import BERT4Rec
from seqrec.pipeline import fit

ITEM_COUNT = 150
parametrize_split = pytest.mark.parametrize("split", ["leave_one_out", "last_visit", "time"])


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    visits = {
        user: [(rng.zipf(1.2, rng.integers(1, 5)) % ITEM_COUNT).tolist() for _ in range(rng.integers(3, 9))]
        for user in range(80)
    }
    return read_interactions(to_event_columns(visits | {80: [rng.permutation(ITEM_COUNT).tolist(), [1], [2]]}))


def to_lists(histories):
    return [histories.events[start : start + n].tolist() for start, n in zip(*histories[1:3], strict=True)]


def compute_naive_metrics(targets, score, settings, negatives):
    """`score(visit_index, history)` returns the items' scores."""
    by_user = defaultdict(list)
    for index, (history, visit) in enumerate(zip(to_lists(targets.histories), to_lists(targets.visits), strict=True)):
        scores = score(index, history)
        relevant = set(visit)
        candidates = set(range(ITEM_COUNT)) - set(history if settings.remove_seen else ())
        candidates = candidates if negatives is None else relevant | set(negatives[index]) - {-1}
        ranking = sorted(candidates, key=lambda item: (scores[item], item not in relevant), reverse=True)
        metrics = {}
        for k in settings.cutoffs:
            hits = [rank for rank, item in enumerate(ranking[:k], 1) if item in relevant]
            ideal = sum(1 / log2(rank + 2) for rank in range(min(k, len(relevant))))
            metrics |= {f"hr@{k}": bool(hits), f"recall@{k}": len(hits) / len(relevant)}
            metrics |= {
                f"ndcg@{k}": sum(1 / log2(x + 1) for x in hits) / ideal,
                f"mrr@{k}": (hits and 1 / hits[0]) or 0,
            }
        by_user[targets.users[index]].append(metrics)
    return {name: np.mean([np.mean([x[name] for x in visits]) for visits in by_user.values()]) for name in metrics}


def test_user_metrics_match_known_values():
    ranks = np.array([1, 3, 2, 11, MISS])
    visits = np.array([0, 0, 1, 1, 2])
    sizes = np.array([2, 4, 1])
    actual = compute_user_metrics(ranks, visits, sizes, np.array([0, 1, 1]), (2,))
    ndcg = 1 / (1 + 1 / log2(3))
    expected = {"hr@2": [1, 0.5], "recall@2": [0.5, 0.125], "ndcg@2": [ndcg, (1 - ndcg) / 2], "mrr@2": [1, 0.25]}
    assert actual == {name: pytest.approx(values) for name, values in expected.items()}


@parametrize_split
@pytest.mark.parametrize("remove_seen", [False, True])
@pytest.mark.parametrize("protocol", ["full", "uniform100"])
def test_baselines_match_naive_counts(log, split, remove_seen, protocol, monkeypatch):
    monkeypatch.setattr(baselines, "_EVENTS_PER_CHUNK", 200)
    monkeypatch.setattr(popularity, "_MAX_SNAPSHOTS", log.num_events)
    monkeypatch.setattr(popularity, "_MIN_HALF_LIFE", 100)
    settings = Settings(split=split, remove_seen=remove_seen, protocol=protocol)
    train, _, test, *_ = split_log(log, settings)
    counts = Counter(item for items in to_lists(train) for item in items)
    pairs = Counter(pair for items in to_lists(train) for pair in pairwise(items))
    stream = log.items[np.argsort(log.times, kind="stable")]

    def score_recent_popularity(index, history, offset=-1):
        earlier = stream[
            : np.count_nonzero(log.times < log.times[test.histories.starts[index] + len(history) + offset])
        ]
        decayed = np.bincount(earlier, 0.5 ** (np.arange(len(earlier))[::-1] / 100), ITEM_COUNT)
        return [(decayed[i], counts[i]) for i in range(ITEM_COUNT)]

    score_functions = {
        "popularity": lambda _, history: counts,
        "markov": lambda _, history: [(pairs[history[-1], i], counts[i]) for i in range(ITEM_COUNT)],
        "own_recent": lambda _, history: [
            (-history[::-1].index(i) if i in history else -999, counts[i]) for i in range(ITEM_COUNT)
        ],
        "own_frequent": lambda _, history: [(history.count(i), counts[i]) for i in range(ITEM_COUNT)],
        "recent_popularity": score_recent_popularity,
    }
    if split == "time":
        score_functions["trending"] = lambda index, history: score_recent_popularity(index, history, offset=0)
    evaluator = Evaluator(test, train.count_items(ITEM_COUNT), settings)
    actual = evaluator.evaluate_baselines(
        baselines.Baselines(train, train.count_items(ITEM_COUNT)), Histories.from_log(log)
    )
    assert actual.keys() == score_functions.keys()
    for name, score_function in score_functions.items():
        assert actual[name].compute_means() == pytest.approx(
            compute_naive_metrics(test, score_function, settings, evaluator.negatives)
        ), name


def test_sampled_negatives_are_distinct_unseen_and_weighted(log):
    test = split_log(log, Settings()).test
    weights = np.array([0] * 10 + [1] * 70 + [9] * 70)
    negatives = draw_negatives(test, weights, True, np.random.default_rng(0))
    for row, history in zip(negatives[:-1], log.histories().values(), strict=False):
        assert len(set(row) - set(history) - set(range(-1, 10))) == 100
    assert (negatives[-1] == -1).all()
    assert np.mean(negatives[:-1] >= 80) > 0.62


@parametrize_split
@pytest.mark.parametrize("protocol", ["full", "uniform100", "popularity100"])
def test_model_metrics_match_naive_metrics(log, split, protocol, monkeypatch):
    monkeypatch.setattr(scorer, "_MAX_USERS_PER_CHUNK", 50)
    monkeypatch.setattr(scorer, "_TOKENS_PER_CPU_BATCH", 64)
    settings = Settings(split=split, protocol=protocol)
    model = BERT4Rec(ITEM_COUNT, dim=8, max_len=12).eval()
    (train, _, test, *_) = split_log(log, settings)
    model.item_bias.data.normal_(std=0.05)
    # Items 1 to 3 have equal scores, near the top of every ranking.
    model.items.data[1:4] = 0
    model.item_bias.data[1:4] = 0.125
    evaluator = Evaluator(test, train.count_items(ITEM_COUNT), settings)
    histories = to_lists(test.histories)
    scores = [(model.user_vectors(model.batch([x]))[0] @ model.table.T + model.item_bias).tolist() for x in histories]
    expected = compute_naive_metrics(test, lambda index, _: scores[index], settings, evaluator.negatives)
    assert evaluator.evaluate_model(model) == pytest.approx(expected)
    actual = evaluator.evaluate_variants(model, [(None, settings.remove_seen)], describe_lists=True)[0].compute_means()
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    unseen = [sorted(set(range(ITEM_COUNT)) - set(history)) for history in histories]
    top_items = {max(items, key=x.__getitem__) for items, x in zip(unseen, scores, strict=True) if items}
    assert actual["coverage@1"] == len(top_items) / ITEM_COUNT


@parametrize_split
@pytest.mark.parametrize("value", [0.0, torch.nan])
@pytest.mark.parametrize("protocol", ["full", "uniform100"])
def test_constant_or_nan_model_has_no_hits(log, split, value, protocol):
    settings = Settings(split=split, protocol=protocol)
    model = BERT4Rec(ITEM_COUNT, dim=8).eval()
    (train, _, test, *_) = split_log(log, settings)
    model.items.data.fill_(value)
    assert (
        Evaluator(test.take(test.users < 80), train.count_items(ITEM_COUNT), settings).evaluate_model(model)["hr@20"]
        == 0
    )


def test_fit_evaluates_validation_sample_and_all_test_visits(log, monkeypatch):
    monkeypatch.setattr(fit, "_MAX_SAMPLE_VISITS", 30)
    recommender = make_recommender(counts=False, split="leave_one_out", remove_seen=False).fit(log, refit=False)
    metrics = recommender.metrics
    assert metrics["validation"]["ndcg@20"] == recommender.history[metrics["best_epoch"] - 1]["validation"]["ndcg@20"]
    assert (metrics["users"]["validation"], metrics["users"]["test"]) == (30, 81)
    assert "from 30 of its 81 visits" in " ".join(metrics["notes"])


def test_fit_reports_baselines_that_beat_model():
    rng = np.random.default_rng(0)
    repeat_visits = {user: [[item] for item in rng.permutation(300)[:2].tolist() * 3] for user in range(100)}
    metrics = make_recommender(counts=False, epochs=1).fit(to_event_columns(repeat_visits), refit=False).metrics
    assert metrics["baselines"]["own_frequent"]["test"]["hr@5"] == 1
    assert {"own_recent", "own_frequent"} <= set(metrics["beaten_by"]) and "popularity" not in metrics["beaten_by"]
    assert "loses to" in metrics["notes"][0] and "own_recent (0.6309)" in metrics["notes"][0]

"""The defaults above 50,000 items: negatives that follow the batch, the popularity bias, and row-wise updates."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from logs import make_cyclic_log, make_recommender
from torch.testing import assert_close

from seqrec import Recommender, SeqrecError
from seqrec.config.profile import LogProfile
from seqrec.models import SASRec, Task
from seqrec.pipeline.defaults import resolve_settings
from seqrec.pipeline.statistics import DatasetStatistics

SAMPLED = {"loss": "sampled_softmax", "negatives": 16, "popularity_bias": True, "counts": False}


class Custom(SASRec):
    pass


def resolve_defaults(model="sasrec", preset="default", items=370_000, world_size=1, **requested):
    statistics = DatasetStatistics(LogProfile(600_000, items, 7_700_000, 0))
    return resolve_settings(model, preset, requested, statistics, world_size)


def test_negatives_follow_batch_of_one_process():
    assert resolve_defaults().negatives == resolve_defaults(world_size=4).negatives == 4096
    assert [resolve_defaults(batch_size=size).negatives for size in (100, 720, 10_000)] == [1024, 2048, 4096]
    assert resolve_defaults(batch_size=1440, world_size=2).negatives == 2048
    assert resolve_defaults(negatives=64).negatives == 64
    assert resolve_defaults(shared_negatives=False).negatives == 1024
    assert resolve_defaults("hstu", "paper").negatives == 128


def test_row_learning_rate_does_not_follow_batch():
    for options in ({}, {"batch_size": 200}, {"world_size": 4}):
        settings = resolve_defaults(**options)
        assert (settings.update, settings.learning_rate * settings.row_rate_factor) == ("rows", pytest.approx(0.004))
    assert resolve_defaults(learning_rate=0.01).row_rate_factor == 2
    assert resolve_defaults(row_rate_factor=5).row_rate_factor == 5
    with pytest.raises(SeqrecError, match="update is dense"):
        resolve_defaults(items=3000, row_rate_factor=5)


def test_popularity_bias_is_default_for_built_in_models_on_large_catalogues():
    assert resolve_defaults().popularity_bias and resolve_defaults(Custom, popularity_bias=True).popularity_bias
    for options in (
        {"popularity_bias": False},
        {"loss": "gbce"},
        {"items": 3000, "loss": "sampled_softmax"},
        {"model": "hstu", "preset": "paper"},
        {"model": Custom},
    ):
        assert not resolve_defaults(**options).popularity_bias
    with pytest.raises(SeqrecError, match="popularity_bias needs the sampled_softmax loss"):
        resolve_defaults(loss="ce", popularity_bias=True)


def test_popularity_bias_enters_loss_as_in_scoring():
    model = SASRec(30, dim=8, loss="sampled_softmax", popularity_bias=True)
    model.set_popularity(torch.arange(30) ** 2)
    hidden = torch.randn(5, 8)
    targets = torch.tensor([3, 29, 0, 7, 7])
    # With every item as a negative, the sampled softmax is the full one.
    task = Task(model.batch([[1]]), targets, torch.arange(30).unsqueeze(0), torch.zeros(30))
    expected = F.cross_entropy(hidden @ model.table.T + (1 + torch.arange(30) ** 2).log(), targets)
    assert_close(model.item_loss(hidden, task).mean, expected)


@pytest.mark.parametrize("update", ["dense", "rows"])
def test_popularity_bias_counts_trained_events_through_save_and_update(update, tmp_path):
    log = make_cyclic_log(300)
    recommender = make_recommender(**SAMPLED, update=update, epochs=6).fit(log, refit=False, out=tmp_path)
    assert recommender.metrics["test"]["hr@5"] > 0.9

    def assert_bias_counts(model, histories):
        counts = np.bincount(np.concatenate(list(histories)))[model.item_ids.to_numpy()]
        assert model.model.item_bias.cpu().numpy() == pytest.approx(np.log1p(counts))

    loaded = Recommender.load(tmp_path)
    assert_bias_counts(loaded, (items[:-2] for items in log.values()))
    log |= {300: [1, 40, 41]}
    assert_bias_counts(loaded.partial_fit(log), log.values())
    assert loaded.get_item_vectors().schema.field("vector").type.list_size == 17
